#include "ops/reduce.h"

#include <cmath>

#include "onnx/node.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/scan.h"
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

Value sum_of_sizes(Value x, const Shape& axes) { return reduce_sum(abs(x), axes); }
Value sum_of_squares(Value x, const Shape& axes) { return reduce_sum(x * x, axes); }

// Runs a float function on numbers of any type.
Value in_floats(Value x, const auto& function) {
  return cast(function(is_float(x.dtype()) ? x : cast(x, DType::kFloat64)), x.dtype());
}

Value log_of_sum(Value x, const Shape& axes) {
  return in_floats(x, [&](Value floats) { return log(reduce_sum(floats, axes)); });
}

// The gradient at a norm of zero is zero, as in PyTorch.
Value euclidean_norm(Value x, const Shape& axes) {
  return in_floats(sum_of_squares(x, axes), [](Value sum) {
    const Value is_zero = equal(sum, 0);
    return where(is_zero, 0, sqrt(where(is_zero, 1, sum)));
  });
}

Value log_sum_exp(Value x, const Shape& axes) {
  return in_floats(x, [&](Value floats) {
    const Value top = stop_gradient(reduce_max(floats, axes));
    const Value shift = where(is_finite(top), top, 0);
    return log(reduce_sum(exp(floats - shift), axes)) + shift;
  });
}

// Reverses the order of numbers of any type.
Value inverted(Value x) { return is_float(x.dtype()) ? -x : -x - 1; }

template <bool kGreatest>
Results lower_arg_extreme(const OnnxNode& node) {
  const int64_t axis = checked_axis(node.integer("axis", 0), node.input(0).rank());
  const Value x = kGreatest ? node.input(0) : inverted(node.input(0));
  Value y = arg_max(node.flag("select_last_index") ? flip(x, axis) : x, axis);
  if (node.flag("select_last_index")) y = size_like(y, x.dim(axis) - 1) - y;
  return {node.flag("keepdims", true) ? y : squeeze(y, {axis})};
}

Value hard_max(Value x) {
  return cast(equal(iota(x.graph(), x.dim(-1)), arg_max(x, -1)), x.dtype());
}

Results lower_top_k(const OnnxNode& node) {
  const int64_t axis = node.integer("axis", -1);
  const Value x = move_axis(node.input(0), axis, -1);
  const Dim count =
      node.has("k") ? node.integer("k") : require_sizes(reshape(node.input(1), {}))[0];
  const Value indices = top_indices(node.flag("largest", true) ? x : inverted(x), count);
  return {move_axis(gather_elements(x, indices, -1), -1, axis), move_axis(indices, -1, axis)};
}

// Each element takes the place of the next along the axis, and `first` comes in.
Value delayed(Value x, int64_t axis, double first) {
  if (holds_equal(x.dim(axis), 0)) return x;
  return concat(
      {full_like(slice_axis(x, axis, 0, 1), first), slice_axis(x, axis, 0, x.dim(axis) - 1)}, axis);
}

template <bool kProduct>
Results lower_cumulative(const OnnxNode& node) {
  const int64_t axis =
      checked_axis(require_sizes(reshape(node.input(1), {}))[0].pin(), node.input(0).rank());
  const auto oriented = [&](Value x) { return node.flag("reverse") ? flip(x, axis) : x; };
  Value x = oriented(node.input(0));
  if (node.flag("exclusive")) x = delayed(x, axis, kProduct ? 1 : 0);
  return {oriented(kProduct ? linear_scan(x, x * delayed(full_like(x, 0), axis, 1), axis)
                            : running_sum(x, axis))};
}

// The sum so far is kept relative to the greatest element so far.
Results lower_log_cum_sum_exp(const OnnxNode& node) {
  const int64_t axis = node.integer("axis", 0);
  const Value x = move_axis(node.input(0), axis, -1);
  const Value top = stop_gradient(gather_elements(x, running_arg_max(x), -1));
  const Value finite = is_finite(top);
  const Value kept = where(finite, exp(delayed(top, x.rank() - 1, -INFINITY) - top), 0);
  const Value sum = linear_scan(kept, exp(where(finite, x - top, 0)), x.rank() - 1);
  return {move_axis(log(sum) + top, -1, axis)};
}

const bool kAdded = add_lowerings({
    {"ArgMax", lower_arg_extreme<true>},
    {"ArgMin", lower_arg_extreme<false>},
    {"CumProd", lower_cumulative<true>},
    {"CumSum", lower_cumulative<false>},
    {"GlobalAveragePool", global_pool<reduce_mean>},
    {"GlobalMaxPool", global_pool<reduce_max>},
    {"Hardmax", [](const OnnxNode& node) { return along_rows(node, hard_max); }},
    {"LogCumSumExp", lower_log_cum_sum_exp},
    {"LogSoftmax", [](const OnnxNode& node) { return along_rows(node, log_softmax); }},
    {"ReduceL1", reduction<sum_of_sizes>},
    {"ReduceL2", reduction<euclidean_norm>},
    {"ReduceLogSum", reduction<log_of_sum>},
    {"ReduceLogSumExp", reduction<log_sum_exp>},
    {"ReduceMax", reduction<reduce_max>},
    {"ReduceMean", reduction<reduce_mean>},
    {"ReduceMin", reduction<reduce_min>},
    {"ReduceProd", reduction<reduce_product>},
    {"ReduceSum", reduction<reduce_sum>},
    {"ReduceSumSquare", reduction<sum_of_squares>},
    {"Softmax",
     [](const OnnxNode& node) { return along_rows(node, [](Value x) { return softmax(x); }); }},
    {"TopK", lower_top_k},
});

}  // namespace
}  // namespace onnxtrain
