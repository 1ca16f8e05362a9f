#include <algorithm>
#include <numeric>

#include "ir/op.h"
#include "ops/conv.h"
#include "ops/fused.h"
#include "ops/norm.h"
#include "transform/outline.h"
#include "transform/passes.h"
#include "transform/saved_values.h"

// Neighbouring kernels that stream form a run. It ends where something needs one of its results
// whole. Small nodes that do not depend on it go ahead of it.
namespace onnxtrain {
namespace {

// Each member's arrays take a share of the cache.
constexpr size_t kMostMembers = 12;

using Members = std::span<const Node* const>;

// Whether a streaming node reads this input pixel by pixel, and not whole.
bool is_streamed(const Node& node, size_t input) {
  if (node.op == &ops::kFused) return identical(node.inputs[input].shape(), node.attrs.dims);
  return input == 0 || node.op == &ops::kConvWeightGrad;
}

class Pipeliner {
 public:
  Pipeliner(const Graph& graph, const Target& target)
      : graph_(graph),
        target_(target),
        copy_(graph),
        uses_(use_counts(graph)),
        leaders_(graph.nodes().size()) {
    std::iota(leaders_.begin(), leaders_.end(), 0);
  }

  const std::vector<int>& leaders() const { return leaders_; }

  std::unique_ptr<Graph> run() {
    for (const Node& node : graph_.nodes()) {
      if (node.op == &kInput) continue;
      const bool streams = target_.streaming(node) != Streaming::kNone;
      if (streams ? !can_join(node) : !can_go_ahead(node)) end_run();
      if (streams) {
        run_.push_back(&node);
      } else {
        copy_.keep(node);
      }
    }
    end_run();
    return copy_.finish();
  }

 private:
  static bool is_among(Value value, Members members) {
    return std::ranges::count(members, &value.node()) > 0;
  }

  bool is_in_phase(const Node& node) const {
    return run_.empty() || is_leaf(node) || run_[0]->phase == node.phase;
  }

  bool can_join(const Node& node) const {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (is_among(node.inputs[i], run_) &&
          !(ops::is_image(node.inputs[i]) && is_streamed(node, i)))
        return false;
    }
    return is_in_phase(node) && run_.size() < kMostMembers;
  }

  bool can_go_ahead(const Node& node) const {
    const auto is_small = [](const Type& type) {
      return std::ranges::count_if(type.shape, [](Dim size) { return !size.is(1); }) <= 2;
    };
    return is_in_phase(node) &&
           (node.op->view != nullptr || std::ranges::all_of(node.types, is_small)) &&
           std::ranges::none_of(node.inputs, [&](Value input) { return is_among(input, run_); });
  }

  static bool is_recomputed(const Node& node) {
    return node.op == &ops::kConv && node.phase == Phase::kBackward;
  }

  // Windows overlap, so what makes their pixels must be free to make some twice.
  bool can_repeat(const Node& node, Members members) const {
    const bool is_cheap = node.op == &ops::kFused ||
                          (is_recomputed(node) && target_.streaming(node) == Streaming::kPixels);
    if (!is_cheap || node.types.size() > 1) return false;
    int64_t reads = 0;
    for (const Node* member : members) reads += std::ranges::count(member->inputs, node.output());
    return reads == uses_[node.first_value] && std::ranges::all_of(node.inputs, [&](Value input) {
             return !is_among(input, members) ||
                    ((is_recomputed(node) || is_recomputed(input.node())) &&
                     can_repeat(input.node(), members));
           });
  }

  void emit(Members members) {
    for (const Node* member : members) {
      if (target_.streaming(*member) != Streaming::kWindows) continue;
      const auto source = std::ranges::find(members, &member->inputs[0].node());
      if (source == members.end() || can_repeat(**source, members)) continue;
      // What was computed again is kept whole anyway, so its activation need not be.
      const bool goes_along = std::ranges::any_of((*source)->inputs, [&](Value input) {
        return is_among(input, members) && is_recomputed(input.node());
      });
      const auto rest = goes_along ? source : source + 1;
      emit({members.begin(), rest});
      return emit({rest, members.end()});
    }
    const auto is_conv = [](const Node* node) {
      return node->op != &ops::kFused && node->op != &ops::kMoments;
    };
    if (members.size() > 1 && std::ranges::any_of(members, is_conv)) {
      for (const Node* member : members) leaders_[member->id] = members[0]->id;
      return outline(copy_, members, uses_, ops::kPipeline);
    }
    for (const Node* member : members) copy_.keep(*member);
  }

  void end_run() { emit(std::exchange(run_, {})); }

  const Graph& graph_;
  const Target& target_;
  GraphCopy copy_;
  std::vector<int> uses_, leaders_;
  std::vector<const Node*> run_;
};

}  // namespace

std::unique_ptr<Graph> form_pipelines(const Graph& graph, const Target& target) {
  return Pipeliner(graph, target).run();
}

std::vector<int> pipeline_leaders(const Graph& graph, const Target& target) {
  Pipeliner pipeliner(graph, target);
  pipeliner.run();
  return pipeliner.leaders();
}

}  // namespace onnxtrain
