#include "base/error.h"
#include "ir/graph.h"
#include "ir/op.h"

namespace onnxtrain {
namespace {

bool same_type(const Type& a, const Type& b) {
  return a.dtype == b.dtype && hints(a.shape) == hints(b.shape);
}

void require(bool condition, const Node& node, const char* rule) {
  if (!condition) fail("internal error: node {} ({}) {}", node.id, node.op->name, rule);
}

}  // namespace

void verify(const Graph& graph) {
  Phase phase = Phase::kForward;
  for (const Node& node : graph.nodes()) {
    if (is_leaf(node)) continue;
    // Where the rows are split, the forward and backward passes take turns.
    require(phase != Phase::kCommit || node.phase == phase, node, "is out of phase");
    phase = node.phase;
    for (const Value input : node.inputs) {
      require(input && &input.graph() == &graph && input.node().id < node.id, node,
              "reads a value that does not come before it");
    }
    require(std::ranges::equal(node.op->infer(node.inputs, node.attrs), node.types, same_type),
            node, "has other types than its op gives");
  }
  for (const Update& update : graph.updates) {
    require(update.state.is(kInput) && same_type(update.state.type(), update.value.type()),
            update.value.node(), "does not fit the state that it updates");
  }
  if (graph.commit_flag) {
    require(graph.commit_flag.node().phase != Phase::kCommit, graph.commit_flag.node(),
            "decides the commit from inside it");
  }
}

}  // namespace onnxtrain
