#include "ir/rewrite.h"
#include "ops/reduce.h"
#include "transform/passes.h"

namespace onnxtrain {
namespace {

// The order changes no result, so the traced numbers may decide it.
bool expands(const Node& node) {
  int64_t read = 0;
  for (const Value input : node.inputs) read += input.size().hint();
  constexpr int64_t kLeastSize = 1 << 19;
  return node.output().size().hint() > std::max(read, kLeastSize);
}

// Which nodes of the backward pass are read only by its closing check, the commit or the caller.
std::vector<bool> closing_nodes(const Graph& graph) {
  std::vector<bool> closing(graph.nodes().size(), true);
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
    const bool only_passes_on = node->op->view != nullptr && closing[node->id];
    if (node->phase == Phase::kCommit || node->op == &ops::kSquaredNorms || only_passes_on)
      continue;
    for (const Value input : node->inputs) closing[input.node().id] = false;
  }
  return closing;
}

}  // namespace

std::unique_ptr<Graph> postpone_gradients(const Graph& graph) {
  const std::vector<bool> closing = closing_nodes(graph);
  GraphCopy copy(graph);
  std::vector<const Node*> waiting;
  std::vector<bool> waits(graph.nodes().size());
  const auto release = [&] {
    for (const Node* node : std::exchange(waiting, {})) {
      waits[node->id] = false;
      copy.keep(*node);
    }
  };
  for (const Node& node : graph.nodes()) {
    if (node.op == &kInput) continue;
    if (node.phase == Phase::kCommit || node.op == &ops::kSquaredNorms) release();
    waits[node.id] = node.op->view != nullptr ? waits[node.inputs[0].node().id]
                                              : node.phase == Phase::kBackward && !is_leaf(node) &&
                                                    closing[node.id] && expands(node);
    if (waits[node.id]) {
      waiting.push_back(&node);
    } else {
      copy.keep(node);
    }
  }
  release();
  return copy.finish();
}

}  // namespace onnxtrain
