#include "ir/rewrite.h"
#include "ops/movement.h"
#include "transform/passes.h"

namespace onnxtrain {
namespace {

bool is_strided(Value value) {
  return value.node().op->view != nullptr && !value.node().op->keeps_order;
}

bool reads_strided(const Node& node, int input, const Target& target) {
  return node.op->view != nullptr ? !node.op->keeps_order : target.reads_strided(node, input);
}

}  // namespace

std::unique_ptr<Graph> place_copies(const Graph& graph, const Target& target) {
  GraphCopy copy(graph);
  Values dense_copies(graph.value_count());
  const auto make_copy = [&](Value old) {
    return copy.graph().append(ops::kCopy, {copy[old]}, {}, {old.type()}).output();
  };
  const auto dense = [&](Value old) {
    if (!is_strided(old)) return copy[old];
    Value& known = dense_copies[old.id()];
    return known ? known : known = make_copy(old);
  };

  std::vector<bool> is_result(graph.value_count());
  for (const Value result : graph.results()) is_result[result.id()] = true;
  for (const Node& node : graph.nodes()) {
    if (node.op == &kInput) continue;
    copy.stand_in_for(node);
    Values inputs;
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      inputs.push_back(reads_strided(node, i, target) ? copy[node.inputs[i]]
                                                      : dense(node.inputs[i]));
    }
    copy.set(node, copy.graph().append(*node.op, inputs, node.attrs, node.types).outputs());
    if (is_result[node.first_value]) copy.set(node.output(), dense(node.output()));
  }
  return copy.finish();
}

}  // namespace onnxtrain
