#include "ops/pool.h"

#include "base/error.h"
#include "onnx/rules/window.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduce.h"
#include "ops/validate.h"

// ONNX's pooling.
namespace onnxtrain {
namespace {

using namespace ops;

PaddedWindow pooling_window(const OnnxNode& node) {
  return window_over(node, spatial_shape(node.input(0)), node.ints("kernel_shape"));
}

// Row-major positions in `shape` as column-major ones.
Value column_major(Value positions, const Dims& shape) {
  Value result = scalar_like(positions, 0);
  for (auto size = shape.rbegin(); size != shape.rend(); ++size) {
    const Value length = size_like(positions, *size);
    const Value rest = positions / length;
    result = result * length + (positions - rest * length);
    positions = rest;
  }
  return result;
}

// The winners' pixels as positions in the whole channels-first input.
Value winner_positions(const OnnxNode& node, Value winners, const Window& window) {
  Value pixels = cast(winners, DType::kInt64);
  if (node.flag("storage_order")) pixels = column_major(pixels, window.input);
  Dims shape(pixels.rank(), 1);
  shape.front() = pixels.dim(0);
  shape.back() = pixels.dim(-1);
  const Value planes = reshape(iota(node.graph(), product(shape)), shape);
  return channels_first(planes * size_like(planes, product(window.input)) + pixels);
}

Results lower_max_pool(const OnnxNode& node) {
  const Window window = pooling_window(node).window;
  const Value x = channels_last(node.input(0));
  // The integers that ONNX pools have 8 bits, so float32 holds them.
  const Values pooled = max_pool(is_float(x.dtype()) ? x : cast(x, DType::kFloat32), window);
  const Value y = channels_first(cast(pooled[0], x.dtype()));
  if (!node.wants_output(1)) return {y};
  return {y, winner_positions(node, pooled[1], window)};
}

Results lower_max_unpool(const OnnxNode& node) {
  const Value x = node.input(0);
  require_shape(node.input(1), x.shape(), "indices");
  Dims shape = node.has_input(2)
                   ? node.sizes_input(2)
                   : window_onto(node, spatial_shape(x), node.ints("kernel_shape")).input;
  if (!node.has_input(2)) shape.insert(shape.begin(), {x.dim(0), x.dim(1)});
  const Value zeros = broadcast(scalar_like(x, 0), shape);
  const Value indices = check_indices(node.input(1), zeros.size(), {.wraps = false});
  const auto flat = [](Value values) { return reshape(values, {values.size()}); };
  return {reshape(scatter(flat(zeros), flat(indices), flat(x), Combine::kReplace), shape)};
}

// How many elements each window averages, as an image of one channel.
Value window_counts(const OnnxNode& node, const PaddedWindow& padded) {
  const Value one = scalar_like(node.input(0), 1);
  Window window = padded.window;
  for (int axis = 0; node.flag("count_include_pad") && axis < window.rank(); ++axis) {
    window.input[axis] =
        window.input[axis] + std::exchange(window.padding[axis], 0) + padded.padding_after[axis];
  }
  const auto overhangs = [&](int64_t axis) {
    // Counting is right for any size, where a guard would hold only for every other one.
    const bool may = node.flag("ceil_mode") || !padded.padding_after[axis].is(0);
    if (may && !window.input[axis].is_constant()) return true;
    const Dim last = (window.output[axis] - 1) * window.strides[axis] +
                     (window.kernel[axis] - 1) * window.dilations[axis];
    return !window.padding[axis].is(0) || !holds_less(last, window.input[axis]);
  };
  if (std::ranges::none_of(axis_range(0, window.rank()), overhangs)) {
    return size_like(one, element_count(window.kernel));
  }
  return sum_pool(broadcast(one, window.input_shape(1, 1)), window);
}

Results lower_average_pool(const OnnxNode& node) {
  const PaddedWindow padded = pooling_window(node);
  const Value sums = sum_pool(channels_last(node.input(0)), padded.window);
  return {channels_first(sums / window_counts(node, padded))};
}

// The p-norm, given a way to sum. A norm of zero has no slope, as in PyTorch.
template <class Sum>
Value lp_norm(const OnnxNode& node, Value x, const Sum& sum) {
  const int64_t p = node.integer("p", 2);
  if (p < 1) fail("p is {}, but must be at least 1", p);
  if (p == 1) return sum(abs(x));
  const Value total = sum(p == 2 ? x * x : pow(abs(x), static_cast<double>(p)));
  const Value is_zero = equal(total, 0);
  const Value nonzero = where(is_zero, 1, total);
  return where(is_zero, 0, p == 2 ? sqrt(nonzero) : pow(nonzero, 1 / static_cast<double>(p)));
}

Results lower_lp_pool(const OnnxNode& node) {
  const Window window = pooling_window(node).window;
  return {channels_first(lp_norm(node, channels_last(node.input(0)),
                                 [&](Value powers) { return sum_pool(powers, window); }))};
}

Results lower_global_lp_pool(const OnnxNode& node) {
  return {lp_norm(node, node.input(0),
                  [](Value powers) { return reduce_sum(powers, axis_range(2, powers.rank())); })};
}

const bool kAdded = add_lowerings({
    {"AveragePool", lower_average_pool},
    {"GlobalLpPool", lower_global_lp_pool},
    {"LpPool", lower_lp_pool},
    {"MaxPool", lower_max_pool},
    {"MaxUnpool", lower_max_unpool},
});

}  // namespace
}  // namespace onnxtrain
