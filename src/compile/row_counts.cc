#include "compile/row_counts.h"

#include <algorithm>

#include "ir/rewrite.h"
#include "ops/packing.h"
#include "runtime/plan.h"

namespace onnxtrain {
namespace {

const Node* find_counter(const Graph& step) {
  const auto found = std::ranges::find(step.nodes(), &ops::kPlacesWhere, &Node::op);
  return found == step.nodes().end() ? nullptr : &*found;
}

std::unique_ptr<Graph> ending_at(const Node& last) {
  GraphCopy copy(*last.graph);
  const std::vector<bool> live = live_nodes(*last.graph, last.outputs());
  for (const Node& node : last.graph->nodes()) {
    if (live[node.id] && node.op != &kInput) copy.keep(node);
  }
  std::unique_ptr<Graph> graph = copy.finish();
  graph->outputs.clear();
  graph->updates.clear();
  graph->commit_flag = {};
  return graph;
}

}  // namespace

Shape traced_row_counts(const Graph& step) {
  const Node* counter = find_counter(step);
  return counter == nullptr ? Shape() : hints(counter->attrs.dims);
}

Shape count_rows(const Graph& step, const Binding& binding, std::span<void* const> inputs,
                 Backend& backend) {
  const Node* counter = find_counter(step);
  if (counter == nullptr) return {};
  try {
    Arena arena(backend);
    Plan(std::make_shared<Schedule>(ending_at(*counter), backend), binding, backend)
        .run(inputs, arena);
    return binding(counter->attrs.dims);
  } catch (const Surprise& surprise) {
    const std::span<const int64_t> counts = surprise.actual.values<const int64_t>();
    return {counts.begin(), counts.end()};
  }
}

}  // namespace onnxtrain
