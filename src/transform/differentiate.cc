#include <algorithm>

#include "base/error.h"
#include "ops/detach.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduce.h"
#include "transform/passes.h"

namespace onnxtrain {
namespace {

// The float values that depend on any of `inputs`, by value id.
std::vector<bool> varying_values(const Graph& graph, const Values& inputs) {
  std::vector<bool> varies(graph.value_count());
  for (const Value input : inputs) varies[input.id()] = is_float(input.dtype());
  for (const Node& node : graph.nodes()) {
    if (node.op == &ops::kDetach ||
        std::ranges::none_of(node.inputs, [&](Value input) { return varies[input.id()]; }))
      continue;
    for (const Value output : node.outputs()) varies[output.id()] = is_float(output.dtype());
  }
  return varies;
}

// The gradient of a slice or a gather is mostly zeros. Adding only the rest, in place, keeps a loop
// over the rows of one array linear.
Value accumulate(Value total, Value part) {
  const Node& node = part.node();
  if (part.is(ops::kPad))
    return total.graph().apply(ops::kAddToSlice, {total, part.operand(0)}, node.attrs)[0];
  if (part.is(ops::kScatterAdd) && node.attrs.ints[0] == 0) {
    return ops::scatter(total, part.operand(1), part.operand(0), ops::Combine::kAdd);
  }
  return total + part;
}

}  // namespace

Values differentiate(Value output, Value seed, const Values& inputs) {
  Graph& graph = output.graph();
  const std::vector<bool> varies = varying_values(graph, inputs);
  Values gradients(varies.size());
  if (varies[output.id()]) gradients[output.id()] = seed;

  graph.phase = Phase::kBackward;
  for (int id = output.node().id; id >= 0; --id) {
    const Node& node = graph.nodes()[id];
    const auto first = gradients.begin() + node.first_value;
    Backward backward{node, Values(first, first + std::ssize(node.types))};
    if (is_leaf(node) || std::ranges::all_of(backward.gradients, std::logical_not())) continue;
    if (node.op->gradient == nullptr) fail("internal error: {} has no gradient", node.op->name);
    for (const Value input : node.inputs) backward.wanted.push_back(varies[input.id()]);

    graph.origin = node.origin;
    const Values parts = node.op->gradient(backward);
    for (size_t i = 0; i < parts.size(); ++i) {
      if (!parts[i] || !backward.wanted[i]) continue;
      const Value part = ops::sum_to(parts[i], node.inputs[i].shape());
      Value& total = gradients[node.inputs[i].id()];
      total = total ? accumulate(total, part) : part;
    }
  }

  Values results;
  for (const Value input : inputs) results.push_back(gradients[input.id()]);
  return results;
}

}  // namespace onnxtrain
