#include "transform/recompute_choices.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <numeric>

#include "base/error.h"
#include "ir/arrays.h"
#include "ops/attention.h"
#include "ops/elementwise.h"
#include "ops/fused.h"
#include "ops/random.h"

namespace onnxtrain {
namespace {

using Droppable = SavedValues::Droppable;

constexpr std::array<std::string_view, 3> kKinds{"gelu", "attention", "dropout"};

// Zero unless the choice is "layers:N".
int64_t layers_in(std::string_view choice) {
  constexpr std::string_view kPrefix = "layers:";
  if (!choice.starts_with(kPrefix)) return 0;
  int64_t count = 0;
  const char* end = choice.data() + choice.size();
  return std::from_chars(choice.data() + kPrefix.size(), end, count).ptr == end ? count : 0;
}

// The op of an activation or a draw is inside a fused node by now.
bool is_kind(const Node& node, std::string_view kind) {
  if (node.phase != Phase::kForward) return false;
  if (kind == "attention") return node.op == &ops::kAttention;
  if (node.op != &ops::kFused) return false;
  const auto has = [&](const Op& op) {
    return std::ranges::count(node.attrs.body->nodes(), &op, &Node::op) > 0;
  };
  if (kind == "dropout") return has(ops::kUniform);
  // Its approximations are x times a sigmoid or a tanh.
  return has(ops::kGelu) || has(ops::kSilu) ||
         (has(ops::kMul) && (has(ops::kSigmoid) || has(ops::kTanh)));
}

bool has_kind(const Graph& graph, std::string_view kind) {
  return std::ranges::any_of(graph.nodes(), [&](const Node& node) { return is_kind(node, kind); });
}

// The inputs that are as large as the result, or for attention the queries, keys and values.
Values main_inputs(const Node& node) {
  Values inputs;
  for (int i = 0; i < std::ssize(node.inputs); ++i) {
    if (node.op == &ops::kAttention ? i <= ops::kValues
                                    : node.inputs[i].size().hint() == node.output().size().hint())
      inputs.push_back(base_of(node.inputs[i]));
  }
  return inputs;
}

void choose_kind(const SavedValues& saved, std::string_view kind, Recomputed& chosen) {
  const auto choose = [&](const Node& node) { chosen[node.id] = saved.find(node) != nullptr; };
  for (const Node& node : saved.graph.nodes()) {
    if (!is_kind(node, kind)) continue;
    const Values inputs = main_inputs(node);
    // A sum with the layer's input is what the next layers are recomputed from.
    if (kind == "dropout" && inputs.size() > 1) continue;
    choose(node);
    for (const Value input : inputs) choose(input.node());
  }
}

// A layer has one attention, or in a model with none, one product with weights. It ends where the
// least passes on to the next.
class Layers {
 public:
  explicit Layers(const SavedValues& saved)
      : saved_(saved), attends_(has_kind(saved.graph, "attention")) {
    // The parts of a split batch repeat the layers, with the same origins.
    std::map<const void*, int64_t> numbers;
    for (const Node& node : saved.graph.nodes()) {
      const bool is_product = node.op->flops != nullptr && node.op != &ops::kFused;
      if (node.phase == Phase::kForward && (attends_ ? node.op == &ops::kAttention : is_product)) {
        const int64_t number = numbers.emplace(node.origin.get(), numbers.size()).first->second;
        marks_.push_back({node.id, number});
      }
    }
    count_ = std::ssize(numbers);
    measure_passing();
  }

  int64_t count() const { return count_; }

  // The last layer is kept, since its backward pass follows at once. A layer that is one product
  // has nothing inside it, so only some of those keep their ends.
  void choose_first(int64_t wanted, Recomputed& chosen) const {
    wanted = std::min(wanted, count_ - 1);
    const int64_t stride = attends_ ? 1 : std::lround(std::ceil(std::sqrt(wanted)));
    int begin = 0;
    for (size_t i = 0; i + 1 < marks_.size(); ++i) {
      const auto [id, number] = marks_[i];
      if (number >= wanted || marks_[i + 1].number != number + 1) continue;
      if (number == 0) begin = id;
      while (number == 0 && begin > 0 && !is_backward(begin - 1)) --begin;
      const int end = narrowest(id, marks_[i + 1].id);
      const bool keeps_end = (number + 1) % stride == 0 || number + 1 == wanted;
      for (; begin < end + (keeps_end ? 0 : 1); ++begin)
        chosen[begin] = saved_.find(saved_.graph.nodes()[begin]) != nullptr;
      begin = end + 1;
    }
  }

 private:
  struct Mark {
    int id;
    int64_t number;
  };

  bool is_backward(int id) const { return saved_.graph.nodes()[id].phase == Phase::kBackward; }

  void measure_passing() {
    passing_.resize(saved_.graph.nodes().size());
    for (const Node& node : saved_.graph.nodes()) {
      if (node.phase != Phase::kForward || is_leaf(node) || node.op->view != nullptr) continue;
      for (const Value output : node.outputs()) {
        passing_[node.id] += traced_bytes(output);
        passing_[saved_.lives[output.id()].last_forward] -= traced_bytes(output);
      }
    }
    std::partial_sum(passing_.begin(), passing_.end(), passing_.begin());
  }

  // The last of the saved nodes in this range after which about the least is still to be read.
  int narrowest(int begin, int end) const {
    int best = begin;
    int64_t least = std::numeric_limits<int64_t>::max();
    for (int id = begin; id < end; ++id) {
      const Droppable* saved = saved_.find(saved_.graph.nodes()[id]);
      if (saved == nullptr) continue;
      least = std::min(least, passing_[id]);
      if (passing_[id] - least < saved->bytes / 4) best = id;
    }
    return best;
  }

  const SavedValues& saved_;
  bool attends_;
  std::vector<Mark> marks_;
  int64_t count_ = 0;
  std::vector<int64_t> passing_;  // By node id: the bytes that the forward pass has yet to read.
};

}  // namespace

void check_recompute_choices(const std::vector<std::string>& choices) {
  for (const std::string& choice : choices) {
    if (std::ranges::count(kKinds, choice) > 0 || layers_in(choice) > 0) continue;
    fail(
        "recompute has '{}', but takes 'gelu', 'attention', 'dropout', and 'layers:N' for the "
        "first N layers",
        choice);
  }
}

Recomputed chosen_by_name(const SavedValues& saved, const std::vector<std::string>& choices) {
  Recomputed chosen(saved.graph.nodes().size());
  if (std::ranges::count(saved.graph.nodes(), Phase::kBackward, &Node::phase) == 0) return chosen;
  constexpr const char* kRemedy = "`onnxtrain inspect --memory` lists the choices";
  for (const std::string& choice : choices) {
    if (const int64_t wanted = layers_in(choice); wanted > 0) {
      const Layers layers(saved);
      if (wanted > layers.count())
        fail("recompute has '{}', but the model has {} layers. {}", choice, layers.count(),
             kRemedy);
      layers.choose_first(wanted, chosen);
    } else if (has_kind(saved.graph, choice)) {
      choose_kind(saved, choice, chosen);
    } else {
      fail("recompute has '{}', but none was found in the model. {}", choice, kRemedy);
    }
  }
  return chosen;
}

std::vector<std::string> possible_choices(const SavedValues& saved) {
  std::vector<std::string> choices;
  for (const std::string_view kind : kKinds) {
    if (has_kind(saved.graph, kind)) choices.emplace_back(kind);
  }
  const int64_t count = Layers(saved).count();
  if (count > 2) choices.push_back(text("layers:{}", count / 2));
  if (count > 1) choices.push_back(text("layers:{}", count));
  return choices;
}

}  // namespace onnxtrain
