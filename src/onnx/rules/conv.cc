#include "ops/conv.h"

#include "base/error.h"
#include "onnx/rules/window.h"
#include "onnx/weights.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/interpolate.h"
#include "ops/movement.h"

// ONNX's convolutions. Each is wrapped in transposes to and from channels-last, and those of
// neighbouring layers cancel.
namespace onnxtrain {
namespace {

using namespace ops;

Shape kernel_of(const OnnxNode& node) { return pin(spatial_shape(node.input(1))); }

Value weights_of(const OnnxNode& node) {
  return transpose(node.input(1), kernel_order(node.input(1).rank()));
}

// Each channel `count` times in a row.
Value repeat_channels(Value x, Dim count) {
  Dims shape = x.shape();
  shape.push_back(count);
  const Value repeated = broadcast(unsqueeze(x, -1), shape);
  shape.pop_back();
  shape.back() = shape.back() * count;
  return reshape(repeated, shape);
}

// Groups too narrow to fill a vector are joined, with zeros for the weights between them. Returns
// the weights for the new `window`.
Value join_narrow_groups(Value weights, Window& window) {
  constexpr int64_t kAmpleChannels = 8;
  const int64_t inputs = weights.dim(-2).pin();
  const int64_t outputs = weights.dim(-1).pin() / window.groups;
  const int64_t widest = std::max(inputs, outputs);
  if (widest < 2 || outputs * window.groups != weights.dim(-1).pin()) return weights;
  int64_t joined = kAmpleChannels / widest;
  while (joined > 1 && window.groups % joined != 0) --joined;
  if (joined <= 1) return weights;
  window.groups /= joined;
  const Value group = iota(weights.graph(), joined);
  const Value diagonal = equal(reshape(group, {joined, 1, 1, 1, 1}), unsqueeze(group, 1));
  const Value apart =
      reshape(weights, {element_count(window.kernel), 1, inputs, window.groups, joined, outputs});
  Dims shape = weights.shape();
  shape.end()[-2] = joined * inputs;
  return reshape(where(diagonal, apart, 0), shape);
}

Results lower_conv(const OnnxNode& node) {
  Window window = window_over(node, spatial_shape(node.input(0)), kernel_of(node)).window;
  Value x = channels_last(node.input(0));
  Value weights = weights_of(node);
  // With a copy of its channel for each output, a depth multiplier runs on the depthwise kernels.
  const int64_t outputs = weights.dim(-1).pin();
  if (window.groups > 1 && outputs > window.groups && outputs % window.groups == 0 &&
      x.dim(-1).is(window.groups)) {
    x = repeat_channels(x, outputs / window.groups);
    window.groups = outputs;
  }
  weights = join_narrow_groups(weights, window);
  return {channels_first(conv(x, weights, node.optional_input(2), window))};
}

Results lower_conv_transpose(const OnnxNode& node) {
  Window window = window_onto(node, spatial_shape(node.input(0)), kernel_of(node));
  const Value weights = join_narrow_groups(weights_of(node), window);
  const Value y = conv_input_grad(channels_last(node.input(0)), weights, window);
  if (!node.has_input(2)) return {channels_first(y)};
  require_shape(node.input(2), {y.dim(-1)}, "a bias");
  return {channels_first(y + node.input(2))};
}

// Where each tap of each output reads along one axis of the padded input, as [outputs, taps].
Value tap_places(Graph& graph, const Window& window, int axis) {
  const auto along = [&](const Dims& sizes, int64_t step) {
    Dims shape(sizes.size(), 1);
    shape[axis] = sizes[axis];
    const Value places = reshape(iota(graph, sizes[axis]), shape);
    return reshape(broadcast(places * size_like(places, step), sizes), {product(sizes)});
  };
  return unsqueeze(along(window.output, window.strides[axis]), 1) +
         along(to_dims(window.kernel), window.dilations[axis]);
}

// Samples the input at each shifted tap, and convolves the taps of each output as a short line.
Results lower_deform_conv(const OnnxNode& node) {
  const Window window = window_over(node, spatial_shape(node.input(0)), kernel_of(node)).window;
  const Value x = channels_last(node.input(0));
  const int64_t groups = node.integer("offset_group", 1);
  if (groups < 1 || x.dim(-1).pin() % groups != 0) {
    fail("{} offset groups do not divide {} channels", groups, x.dim(-1).hint());
  }
  const Dim batch = x.dim(0);
  const Dim channels = floor_div(x.dim(-1), groups);
  const Dim outputs = product(window.output);
  const int64_t taps = element_count(window.kernel);
  // [batch * groups, outputs, taps, count]: each offset group is an image of its own.
  const auto per_tap = [&](int input, int64_t count, const char* role) {
    Dims shape = window.output;
    shape.insert(shape.begin(), {batch, groups * taps * count});
    require_shape(node.input(input), shape, role);
    return move_axis(reshape(node.input(input), {batch * groups, taps, count, outputs}), 3, 1);
  };
  const Value offsets = per_tap(2, window.rank(), "offsets");
  std::vector<Taps> axes;
  for (int axis = 0; axis < window.rank(); ++axis) {
    const Value places = cast(tap_places(node.graph(), window, axis), offsets.dtype()) -
                         size_like(offsets, window.padding[axis]);
    const Value coordinates = squeeze(slice_axis(offsets, 3, axis, 1), {3}) + places;
    axes.push_back(with_zeros_outside(linear_taps(coordinates), window.input[axis]));
  }
  if (node.has_input(4)) axes[0].weights = axes[0].weights * squeeze(per_tap(4, 1, "a mask"), {3});
  const Value images =
      move_axis(reshape(x, {batch, product(window.input), groups, channels}), 2, 1);
  const Value samples =
      interpolate(reshape(images, window.input_shape(batch * groups, channels)), axes);
  const Value lines = move_axis(reshape(samples, {batch, groups, outputs * taps, channels}), 1, 2);

  const Value weights = weights_of(node);
  const Window line{{taps}, {1}, {1}, {0}, {taps}, {1}, window.groups};
  const Value y = conv(reshape(lines, {batch * outputs, taps, x.dim(-1)}),
                       reshape(weights, {taps, weights.dim(-2), weights.dim(-1)}),
                       node.optional_input(3), line);
  return {channels_first(reshape(y, window.output_shape(batch, y.dim(-1))))};
}

// Adds the columns into a padded image, and cuts the padding off.
Results lower_col2im(const OnnxNode& node) {
  const Value columns = node.input(0);
  const auto [window, after] = window_over(node, node.sizes_input(1), node.ints_input(2));
  const int64_t taps = element_count(window.kernel);
  require_rank(columns, 3, "columns");
  const Dim batch = columns.dim(0);
  const Dim channels = floor_div(columns.dim(1), taps);
  const Dim outputs = product(window.output);
  require_shape(columns, {batch, channels * taps, outputs}, "columns");
  Dims padded{batch};
  Dims starts{0};
  Value pixels = scalar(node.graph(), 0, DType::kInt64);
  for (int axis = 0; axis < window.rank(); ++axis) {
    padded.push_back(starts.emplace_back(window.padding[axis]) + window.input[axis] + after[axis]);
    pixels = pixels * size_like(pixels, padded.back()) + tap_places(node.graph(), window, axis);
  }
  const Dims table{batch, product(std::span(padded).subspan(1)), channels};
  padded.push_back(channels);
  starts.emplace_back(0);
  const Value updates = transpose(reshape(columns, {batch, channels, taps, outputs}), {0, 3, 2, 1});
  const Value images = reshape(scatter_add(updates, pixels, 1, table), padded);
  return {channels_first(
      slice(images, starts, window.input_shape(batch, channels), Shape(padded.size(), 1)))};
}

const bool kAdded = add_lowerings({
    {"Col2Im", lower_col2im},
    {"Conv", lower_conv},
    {"ConvTranspose", lower_conv_transpose},
    {"DeformConv", lower_deform_conv},
});

}  // namespace
}  // namespace onnxtrain
