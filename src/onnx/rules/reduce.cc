#include "ops/reduce.h"

#include "onnx/node.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/softmax.h"

// ONNX ops that reduce or normalise along axes.
namespace onnxtrain {
namespace {

using namespace ops;

template <auto kReduce>
Results reduction(const OnnxNode& node) {
  const Value x = node.input(0);
  Shape axes = pin(node.list("axes", 1).value_or(Dims()));
  if (axes.empty() && !node.flag("noop_with_empty_axes")) axes = axis_range(0, x.rank());
  const Value y = kReduce(x, axes);
  return {node.flag("keepdims", true) ? y : squeeze(y, axes)};
}

template <auto kReduce>
Results global_pool(const OnnxNode& node) {
  return {kReduce(node.input(0), axis_range(2, node.input(0).rank()))};
}

// Before opset 13 the axis began the rows, and all later axes were normalised together.
Results along_rows(const OnnxNode& node, Value (*normalize)(Value)) {
  const Value x = node.input(0);
  const int64_t axis = checked_axis(node.integer("axis", node.opset() < 13 ? 1 : -1), x.rank());
  if (node.opset() < 13 && axis != x.rank() - 1)
    return {reshape(normalize(flatten(x, axis)), x.shape())};
  return {move_axis(normalize(move_axis(x, axis, -1)), -1, axis)};
}

const bool kAdded = add_lowerings({
    {"GlobalAveragePool", global_pool<reduce_mean>},
    {"GlobalMaxPool", global_pool<reduce_max>},
    {"LogSoftmax", [](const OnnxNode& node) { return along_rows(node, log_softmax); }},
    {"ReduceMax", reduction<reduce_max>},
    {"ReduceMean", reduction<reduce_mean>},
    {"ReduceMin", reduction<reduce_min>},
    {"ReduceProd", reduction<reduce_product>},
    {"ReduceSum", reduction<reduce_sum>},
    {"Softmax",
     [](const OnnxNode& node) { return along_rows(node, [](Value x) { return softmax(x); }); }},
});

}  // namespace
}  // namespace onnxtrain
