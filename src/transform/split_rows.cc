#include "transform/split_rows.h"

#include <algorithm>

#include "ir/rewrite.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/softmax.h"
#include "ops/validate.h"
#include "transform/cuts.h"
#include "transform/saved_values.h"

// Cuts spread forward from a seed through the nodes that have a rule for them. Going back, a node
// leaves that region if the region needs it whole. What remains is emitted once for each part,
// after everything that does not depend on it.
namespace onnxtrain {
namespace {

struct Seed {
  Dim rows;
  Values batch{};              // Inputs with their rows first,
  const Node* head = nullptr;  // or a node, and where its first input has them.
  Cut cut{};
};

class Splitter {
 public:
  Splitter(const Graph& graph, int64_t parts)
      : graph_(graph),
        count_(parts),
        copy_(graph),
        live_(live_nodes(graph, graph.results())),
        uses_(use_counts(graph)),
        last_read_(graph.value_count()),
        spreading_(graph.value_count()),
        cuts_(graph.nodes().size()),
        comes_first_(graph.nodes().size()),
        waits_(graph.nodes().size()),
        in_part_(graph.value_count()) {
    for (const Node& node : graph.nodes()) {
      for (const Value input : node.inputs) {
        if (live_[node.id]) last_read_[input.id()] = node.id;
      }
    }
  }

  // Seeds must come in the order of the graph.
  void split(const Seed& seed) {
    const int first = seed.head != nullptr ? seed.head->id : 0;
    if (first < next_) return;
    keep_until(first);
    int end = spread(seed, first);
    shrink(first, end);
    while (end > first && !cuts_[end - 1]) --end;
    std::vector<const Node*> region;
    std::vector<const Node*> waiting;
    for (; next_ < end; ++next_) {
      const Node& node = graph_.nodes()[next_];
      waits_[next_] = cuts_[next_] || std::ranges::any_of(node.inputs, [&](Value input) {
                        return input.node().id >= first && waits_[input.node().id];
                      });
      if (waits_[next_]) {
        (cuts_[next_] ? region : waiting).push_back(&node);
      } else {
        keep(node);
      }
    }
    emit(region, seed.rows);
    for (const Node* node : region) cuts_[node->id].reset();
    for (const Node* node : waiting) keep(*node);
  }

  std::unique_ptr<Graph> finish() {
    keep_until(static_cast<int>(graph_.nodes().size()));
    return copy_.finish();
  }

 private:
  void keep(const Node& node) {
    if (live_[node.id] && node.op != &kInput) copy_.keep(node);
  }

  void keep_until(int end) {
    for (; next_ < end; ++next_) keep(graph_.nodes()[next_]);
  }

  // Gives the end of the nodes that were reached. A head's cuts spread only through its scores.
  int spread(const Seed& seed, int first) {
    const int64_t least_size = seed.head != nullptr ? seed.head->output().size().hint() : 1;
    int last = first;
    Values marked;
    const auto mark = [&](Value value, const Cut& cut) {
      if (!cut.has_rows() || value.size().hint() < least_size) return;
      spreading_[marked.emplace_back(value).id()] = cut;
      last = std::max(last, last_read_[value.id()]);
    };
    for (const Value input : seed.batch) mark(input, {0});
    for (int id = first; id <= last; ++id) {
      const Node& node = graph_.nodes()[id];
      if (!live_[id] || node.phase == Phase::kCommit) continue;
      std::optional<NodeCuts>& cuts = cuts_[id];
      if (&node == seed.head) cuts = cuts_from(node, 0, seed.cut, seed.rows);
      for (int i = 0; !cuts && i < std::ssize(node.inputs); ++i) {
        const Cut& cut = spreading_[node.inputs[i].id()];
        if (cut.has_rows()) cuts = cuts_from(node, i, cut, seed.rows);
      }
      for (int i = 0; cuts && i < std::ssize(node.types); ++i)
        mark(node.output(i), cuts->outputs[i]);
    }
    for (const Value value : marked) spreading_[value.id()] = {};
    return last + 1;
  }

  // Checks stay whole, so that they guard what follows and name places in the whole batch.
  void shrink(int first, int end) {
    for (int id = end - 1; id >= first; --id) {
      const Node& node = graph_.nodes()[id];
      if (!live_[id]) continue;
      if (ops::is_check(node) || node.op == &kAssume) comes_first_[id] = true;
      if (comes_first_[id]) cuts_[id].reset();
      const std::optional<NodeCuts>& cuts = cuts_[id];
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        if (comes_first_[id] || (cuts && !is_made_as(node.inputs[i], cuts->inputs[i])))
          comes_first_[node.inputs[i].node().id] = true;
      }
    }
  }

  bool is_made_as(Value value, const Cut& wanted) const {
    const std::optional<NodeCuts>& cuts = cuts_[value.node().id];
    return cuts && cuts->outputs[value.index()].agrees_with(wanted);
  }

  void emit(const std::vector<const Node*>& region, Dim rows) {
    // What remains of a value's uses are those that need it whole.
    for (const Node* node : region) {
      for (const Value input : node->inputs) uses_[input.id()] -= cuts_[input.node().id] ? 1 : 0;
    }
    std::vector<Part> parts;
    std::unordered_map<int, Values> pieces;
    for (int64_t i = 0; i < count_; ++i) {
      const Dim start = floor_div(rows * i, count_);
      parts.push_back({rows, start, floor_div(rows * (i + 1), count_) - start});
      for (const Node* node : region) emit_part(*node, parts.back(), pieces);
    }
    for (const Node* node : region) {
      copy_.stand_in_for(*node);
      for (const Value output : node->outputs()) {
        const auto found = pieces.find(output.id());
        if (found != pieces.end())
          copy_.set(output, join_parts(found->second, parts, cut_of(output), output.shape()));
      }
    }
  }

  void emit_part(const Node& node, const Part& part, std::unordered_map<int, Values>& pieces) {
    copy_.stand_in_for(node);
    const NodeCuts& cuts = cuts_of(node);
    const Values results = apply(node, cuts, part);
    for (const Value output : node.outputs()) {
      const Value result = in_part_[output.id()] = results[output.index()];
      if (uses_[output.id()] == 0) continue;
      if (cut_of(output).has_rows()) {
        pieces[output.id()].push_back(result);
      } else {
        copy_.set(output, add_part(copy_[output], result));
      }
    }
  }

  // NOLINTNEXTLINE(*-unchecked-optional-access): only for the nodes of the region.
  const NodeCuts& cuts_of(const Node& node) const { return *cuts_[node.id]; }
  const Cut& cut_of(Value value) const { return cuts_of(value.node()).outputs[value.index()]; }

  Values apply(const Node& node, const NodeCuts& cuts, const Part& part) {
    Values inputs;
    for (size_t i = 0; i < node.inputs.size(); ++i)
      inputs.push_back(part_of(node.inputs[i], cuts.inputs[i], part));
    return part.apply(node, cuts, std::move(inputs));
  }

  // A value that is larger than all its operands, as a mask is, is made part by part too.
  Value part_of(Value value, const Cut& cut, const Part& part) {
    const Node& node = value.node();
    if (cuts_[node.id]) return in_part_[value.id()];
    const bool is_cheap =
        node.op->element_loop != nullptr || node.op == &ops::kBroadcast || node.op == &ops::kGather;
    const bool expands =
        cut.has_rows() && is_cheap && std::ranges::all_of(node.inputs, [&](Value input) {
          return traced_bytes(input) < traced_bytes(value);
        });
    const std::optional<std::vector<int>> axes =
        expands ? input_axes(node, cut.axis) : std::nullopt;
    if (!axes) return part.of(copy_[value], cut);
    NodeCuts cuts{.outputs = {cut}};
    for (const int axis : *axes) cuts.inputs.push_back({axis, cut.outer});
    return apply(node, cuts, part)[0];
  }

  const Graph& graph_;
  int64_t count_;
  GraphCopy copy_;
  int next_ = 0;  // The first node that has not been copied.
  std::vector<bool> live_;
  std::vector<int> uses_, last_read_;
  std::vector<Cut> spreading_;
  std::vector<std::optional<NodeCuts>> cuts_;  // For the nodes of the region.
  std::vector<bool> comes_first_, waits_;
  Values in_part_;
};

Seed batch_seed(const Graph& graph, size_t data_count) {
  Seed seed;
  for (const Value input : std::span(graph.inputs()).first(data_count)) {
    if (input.rank() == 0 || input.size().hint() == 0) continue;
    if (seed.batch.empty()) seed.rows = input.dim(0);
    if (holds_equal(input.dim(0), seed.rows)) seed.batch.push_back(input);
  }
  return seed;
}

// The product that the scores come from, through views and element-wise ops.
const Node* product_behind(Value scores) {
  const int64_t size = scores.size().hint();
  while (scores.node().op->flops == nullptr) {
    const Node& node = scores.node();
    const auto input =
        std::ranges::find(node.inputs, size, [](Value value) { return value.size().hint(); });
    if (input == node.inputs.end() || (!node.op->view && !node.op->element_loop)) return nullptr;
    scores = *input;
  }
  return &scores.node();
}

// Each is cut along its longest axis but the last.
std::vector<Seed> head_seeds(const Graph& graph) {
  const std::vector<bool> live = live_nodes(graph, graph.results());
  std::vector<Seed> seeds;
  for (const Node& node : graph.nodes()) {
    if (!live[node.id] || (node.op != &ops::kCrossEntropy && node.op != &ops::kLogSoftmax))
      continue;
    const Node* head = product_behind(node.inputs[0]);
    if (head == nullptr) continue;
    Seed seed{.head = head};
    for (int axis = 0; axis + 1 < head->inputs[0].rank(); ++axis) {
      const Dim rows = head->inputs[0].dim(axis);
      if (rows.hint() > std::max<int64_t>(seed.rows.hint(), 1) && cuts_from(*head, 0, {axis}, rows))
        seed = {.rows = rows, .head = head, .cut = {axis}};
    }
    seeds.push_back(seed);
  }
  return seeds;
}

}  // namespace

int64_t batch_rows(const Graph& graph, size_t data_count) {
  return batch_seed(graph, data_count).rows.hint();
}

std::unique_ptr<Graph> split_batch(const Graph& graph, size_t data_count, int64_t parts) {
  Splitter splitter(graph, parts);
  splitter.split(batch_seed(graph, data_count));
  return splitter.finish();
}

bool splits_much(const Graph& whole, const Graph& halves) {
  const auto forward_nodes = [](const Graph& graph) {
    const std::vector<bool> live = live_nodes(graph, graph.results());
    return std::ranges::count_if(graph.nodes(), [&](const Node& node) {
      return live[node.id] && node.phase == Phase::kForward && node.op->flops != nullptr;
    });
  };
  return 4 * forward_nodes(halves) >= 5 * forward_nodes(whole);
}

HeadSize largest_head(const Graph& graph) {
  HeadSize largest;
  for (const Seed& seed : head_seeds(graph)) {
    const int64_t bytes = traced_bytes(seed.head->output());
    if (bytes > largest.bytes) largest = {seed.rows.hint(), bytes};
  }
  return largest;
}

std::unique_ptr<Graph> split_heads(const Graph& graph, int64_t parts) {
  Splitter splitter(graph, parts);
  for (const Seed& seed : head_seeds(graph)) {
    if (seed.rows.hint() >= parts) splitter.split(seed);
  }
  return splitter.finish();
}

}  // namespace onnxtrain
