#include "transform/saved_values.h"

#include <algorithm>

#include "ir/arrays.h"
#include "ir/rewrite.h"
#include "ops/conv.h"
#include "ops/custom.h"

namespace onnxtrain {
namespace {

using Droppable = SavedValues::Droppable;

// What two cores compute while they move a byte, and while they start a kernel.
constexpr double kPerByte = 10;
constexpr double kPerKernel = 5e5;

// A user's function may count its calls.
bool can_repeat(const Node& node) {
  return node.phase == Phase::kForward && !is_leaf(node) && node.op->view == nullptr &&
         node.op != &ops::kCustom;
}

// Walks back to values that are kept anyway, or are so small that they might as well be.
void find_recipe(const SavedValues& saved, Droppable& target) {
  constexpr size_t kMostNodes = 32;
  constexpr int64_t kSmallShare = 16;
  std::vector<int>& recipe = target.recipe = {target.node->id};
  for (size_t next = 0; next < recipe.size(); ++next) {
    const Node& node = saved.graph.nodes()[recipe[next]];
    target.work += work_of(node);
    for (const Value input : node.inputs) {
      const Value base = base_of(input);
      if (is_leaf(base.node()) || std::ranges::count(recipe, base.node().id) > 0) continue;
      if (!saved.is_saved(base) && can_repeat(base.node()) && recipe.size() < kMostNodes &&
          traced_bytes(base) * kSmallShare >= target.bytes) {
        recipe.push_back(base.node().id);
      } else if (std::ranges::count(target.sources, base) == 0) {
        target.sources.push_back(base);
      }
    }
  }
  std::ranges::sort(recipe);
}

std::unique_ptr<Graph> without_dead_nodes(const Graph& graph) {
  const std::vector<bool> live = live_nodes(graph, graph.results());
  GraphCopy copy(graph);
  for (const Node& node : graph.nodes()) {
    if (live[node.id] && node.op != &kInput) copy.keep(node);
  }
  return copy.finish();
}

class Repeater {
 public:
  Repeater(const SavedValues& saved, const Recomputed& recomputed)
      : saved_(saved),
        recomputed_(recomputed),
        copy_(saved.graph),
        again_(saved.graph.value_count()) {}

  std::unique_ptr<Graph> run() {
    for (const Node& node : saved_.graph.nodes()) {
      if (node.op == &kInput) continue;
      if (node.phase != Phase::kBackward || node.op->view != nullptr) {
        copy_.keep(node);
        continue;
      }
      copy_.stand_in_for(node);
      if (saved_.leaders[node.id] == node.id && !is_leaf(node)) forget_streamed(node);
      for (const Value input : node.inputs) bring_back(base_of(input));
      copy_.set(node, append(node));
    }
    return without_dead_nodes(*copy_.finish());
  }

 private:
  bool is_missing(Value value) const { return recomputed_[value.node().id] && !again_[value.id()]; }

  void bring_back(Value value) {
    for (Values pending{value}; !pending.empty();) {
      if (!is_missing(pending.back())) {
        pending.pop_back();
        continue;
      }
      const Droppable& wanted = *saved_.find(pending.back().node());
      const auto source =
          std::ranges::find_if(wanted.sources, [this](Value other) { return is_missing(other); });
      if (source != wanted.sources.end()) {
        pending.push_back(*source);
        continue;
      }
      for (const int id : wanted.recipe) {
        const Node& node = saved_.graph.nodes()[id];
        if (again_[node.first_value]) continue;
        std::ranges::copy(append(node), again_.begin() + node.first_value);
        if (wanted.streams) streamed_.push_back(&node);
      }
    }
  }

  // A node that reads no image may come between the members of a pipeline.
  void forget_streamed(const Node& next) {
    if (std::ranges::none_of(next.inputs, [](Value input) { return input.rank() > 2; })) return;
    for (const Node* node : std::exchange(streamed_, {}))
      std::fill_n(again_.begin() + node->first_value, node->types.size(), Value());
  }

  Values append(const Node& node) {
    Values inputs;
    for (const Value input : node.inputs) inputs.push_back(latest(input));
    copy_.graph().origin = node.origin;
    return copy_.graph().append(*node.op, inputs, node.attrs, node.types).outputs();
  }

  Value latest(Value value) {
    const Value base = base_of(value);
    if (!again_[base.id()] || (saved_.is_saved(base) && !recomputed_[base.node().id]))
      return copy_[value];
    return value == base ? again_[base.id()] : append(value.node())[0];
  }

  const SavedValues& saved_;
  const Recomputed& recomputed_;
  GraphCopy copy_;
  Values again_;
  std::vector<const Node*> streamed_;  // Those made for the current pipeline.
};

}  // namespace

int64_t traced_bytes(Value value) {
  return element_count(hints(value.shape())) * static_cast<int64_t>(size_of(value.dtype()));
}

double work_of(const Node& node) {
  if (is_leaf(node) || node.op->view != nullptr) return 0;
  int64_t written = 0;
  for (const Value output : node.outputs()) written += traced_bytes(output);
  int64_t read = 0;
  for (const Value input : node.inputs)
    read += std::min(traced_bytes(input), traced_bytes(base_of(input)));
  const Binding traced;
  return flops_of(dense_signature(node, traced)) + kPerByte * static_cast<double>(read + written) +
         kPerKernel;
}

SavedValues::SavedValues(const Graph& step, const Target& target)
    : graph(step), leaders(pipeline_leaders(step, target)), lives(step.value_count()) {
  trace_lives(target);
  int64_t largest = 0;
  for (const Node& node : graph.nodes()) {
    if (std::optional<Droppable> found = as_droppable(node, target))
      largest = std::max(largest, droppable.emplace_back(*std::move(found)).bytes);
  }
  // Computing a few numbers again would only make the step longer.
  constexpr int64_t kLeastShare = 1024;
  std::erase_if(droppable, [&](const Droppable& one) { return one.bytes < largest / kLeastShare; });
}

void SavedValues::trace_lives(const Target& target) {
  const auto read = [this](Value value, Phase phase, int time) -> Life& {
    Life& life = lives[base_of(value).id()];
    life.last = time;
    life.stays = life.stays || phase == Phase::kCommit;
    if (phase == Phase::kForward) life.last_forward = time;
    if (phase != Phase::kForward) life.first_later = std::min(life.first_later, time);
    return life;
  };
  for (const Node& node : graph.nodes()) {
    if (node.op->view != nullptr) continue;
    const bool reads_whole =
        node.phase != Phase::kForward && target.streaming(node) == Streaming::kNone;
    for (const Value output : node.outputs()) read(output, Phase::kForward, node.id);
    for (const Value input : node.inputs)
      read(input, node.phase, node.id).is_read_whole |= reads_whole;
  }
  for (const Value result : graph.results()) read(result, Phase::kCommit, graph.nodes().back().id);
}

std::optional<Droppable> SavedValues::as_droppable(const Node& node, const Target& target) const {
  if (!can_repeat(node)) return std::nullopt;
  Droppable found{&node};
  for (const Value output : node.outputs()) {
    const Life& life = lives[output.id()];
    if (life.stays) return std::nullopt;
    found.bytes += is_saved(output) ? traced_bytes(output) : 0;
    found.last_forward = std::max(found.last_forward, life.last_forward);
    found.first_later = std::min(found.first_later, life.first_later);
    found.last = std::max(found.last, life.last);
  }
  // Statistics are not worth another sweep over what they describe.
  constexpr int64_t kLeastShare = 64;
  const bool reads_leaf = node.inputs.empty() || is_leaf(base_of(node.inputs[0]).node());
  if (found.bytes * kLeastShare <= (reads_leaf ? 0 : traced_bytes(node.inputs[0])) ||
      found.first_later < found.last_forward) {
    return std::nullopt;
  }
  find_recipe(*this, found);
  const Binding traced;
  const double flops = flops_of(dense_signature(node, traced));
  found.streams = node.op == &ops::kConv && target.streaming(node) == Streaming::kPixels &&
                  !lives[node.first_value].is_read_whole && found.recipe.size() <= 2 &&
                  traced_bytes(node.inputs[0]) < found.bytes &&
                  flops < 2 * kPerByte * static_cast<double>(found.bytes);
  if (found.streams) found.work = flops;
  return found;
}

bool SavedValues::is_saved(Value value) const { return lives[value.id()].first_later != kNever; }

const Droppable* SavedValues::find(const Node& node) const {
  const auto found = std::ranges::lower_bound(droppable, node.id, {},
                                              [](const Droppable& each) { return each.node->id; });
  return found != droppable.end() && found->node == &node ? &*found : nullptr;
}

std::unique_ptr<Graph> SavedValues::recompute(const Recomputed& recomputed) const {
  return Repeater(*this, recomputed).run();
}

}  // namespace onnxtrain
