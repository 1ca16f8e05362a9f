#include "ops/norm.h"

#include "base/error.h"
#include "onnx/node.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduce.h"
#include "ops/window.h"

// ONNX's normalisations.
namespace onnxtrain {
namespace {

using namespace ops;

constexpr double kDefaultEpsilon = 1e-5;

// `x` with its axes from `axis` on merged into one.
Value merge_from(Value x, int64_t axis) {
  Dims shape(x.shape().begin(), x.shape().begin() + axis);
  shape.push_back(product(std::span(x.shape()).subspan(axis)));
  return reshape(x, shape);
}

Results lower_batch_norm(const OnnxNode& node) {
  Tracing& tracing = node.tracing();
  const Value input = node.input(0);
  require_rank(input, 1, "an input");
  // Until opset 9, `spatial = 0` gave each pixel of each channel statistics of its own.
  const bool spatial = input.rank() > 1 && node.flag("spatial", true);
  const Value x = spatial ? channels_last(input) : flatten(input, 1);
  const auto restored = [&](Value y) {
    return spatial ? channels_first(y) : reshape(y, input.shape());
  };
  const auto per_channel = [&](int index) {
    const Value given = spatial ? node.input(index) : merge_from(node.input(index), 0);
    require_shape(given, {x.dim(-1)}, "a value for each channel");
    return cast(given, x.dtype());
  };
  const double epsilon = node.real("epsilon", kDefaultEpsilon);
  const bool as_written = tracing.mode == Tracing::Mode::kAsWritten;
  const bool training = as_written
                            ? node.flag("training_mode", node.opset() < 14 && node.wants_output(1))
                            : tracing.statistics.contains(node.input(3).id());
  if (!training) {
    const Value y =
        normalize(x, per_channel(1), per_channel(2), per_channel(3), per_channel(4), epsilon);
    return {restored(y), node.input(3), node.input(4)};
  }

  const Dim rows = floor_div(flatten(x, -1).dim(0) * tracing.real_rows, tracing.traced_rows);
  if (!as_written && holds_less(rows, 2)) {
    fail(
        "in training it needs more than one value for each channel, but its input is {}. Use a "
        "larger batch, or freeze this layer",
        to_string(node.input(0).shape()));
  }
  const BatchNormResult result = batch_norm(x, per_channel(1), per_channel(2), epsilon);
  const Value correction =
      tracing.unbiased_variance ? size_like(x, rows) / size_like(x, rows - 1) : scalar_like(x, 1);
  const double momentum = node.real("momentum", 0.9);
  const auto track = [&](int index, Value observed) {
    const auto state = tracing.statistics.find(node.input(index).id());
    const Value before = state == tracing.statistics.end() ? node.input(index) : state->second;
    const Value latest = reshape(cast(observed, before.dtype()), before.shape());
    const Value after = before * momentum + latest * (1 - momentum);
    if (state != tracing.statistics.end()) state->second = after;
    return after;
  };
  return {restored(result.y), track(3, result.mean), track(4, result.variance * correction)};
}

// The axes that a layer or RMS norm treats as one row.
struct RowAxes {
  Value x;
  int64_t first;
  double epsilon;

  explicit RowAxes(const OnnxNode& node)
      : x(node.input(0)),
        first(checked_axis(node.integer("axis", -1), x.rank())),
        epsilon(node.real("epsilon", kDefaultEpsilon)) {}

  Shape all() const { return axis_range(first, x.rank()); }
  Value rows() const { return merge_from(x, first); }
  // The kernels take one scale and bias for all rows, but ONNX lets them differ by row.
  bool shares(Value values) const { return values.rank() <= x.rank() - first; }
  Value as_row(Operand values) const {
    const Dims row(x.shape().begin() + first, x.shape().end());
    return merge_from(broadcast(values.beside(x), row), 0);
  }
  Value inverse_root_mean_square(Value of) const {
    return 1 / sqrt(reduce_mean(of * of, all()) + epsilon);
  }
};

Results lower_layer_norm(const OnnxNode& node) {
  const RowAxes axes(node);
  const Value x = axes.x;
  const Value scale = node.input(1);
  const Value bias = node.has_input(2) ? node.input(2) : scalar_like(x, 0);
  const auto normalized = [&](Operand gain, Operand offset) {
    return reshape(layer_norm(axes.rows(), axes.as_row(gain), axes.as_row(offset), axes.epsilon),
                   x.shape());
  };
  const Value y = axes.shares(scale) && axes.shares(bias) ? normalized(scale, bias)
                                                          : normalized(1, 0) * scale + bias;
  if (node.output_count() == 1) return {y};
  const Value mean = reduce_mean(x, axes.all());
  return {y, mean, axes.inverse_root_mean_square(x - mean)};
}

Results lower_rms_norm(const OnnxNode& node) {
  const RowAxes axes(node);
  const Value scale = cast(node.input(1), axes.x.dtype());
  const auto normalized = [&](Operand gain) {
    return reshape(rms_norm(axes.rows(), axes.as_row(gain), axes.epsilon), axes.x.shape());
  };
  const Value y =
      cast(axes.shares(scale) ? normalized(scale) : normalized(1) * scale, node.input(1).dtype());
  if (node.output_count() == 1) return {y};
  return {y, axes.inverse_root_mean_square(axes.x)};
}

// Group normalisation of the channels-first `x`, by a node whose scale and bias have `length`
// elements: one for each channel, or one for each group.
Value normalize_groups(const OnnxNode& node, Value x, int64_t groups, Dim length) {
  if (groups < 1 || !holds_equal(floor_div(x.dim(1), groups) * groups, x.dim(1))) {
    fail("{} groups do not divide the channels of {}", groups, to_string(x.shape()));
  }
  const auto per_channel = [&](int index) {
    require_shape(node.input(index), {length}, "a scale and a bias");
    const Dims repeated{length, floor_div(x.dim(1), max(length, 1))};
    return merge_from(broadcast(unsqueeze(node.input(index), 1), repeated), 0);
  };
  return channels_first(group_norm(channels_last(x), per_channel(1), per_channel(2), groups,
                                   node.real("epsilon", kDefaultEpsilon)));
}

Results lower_group_norm(const OnnxNode& node) {
  const Value x = node.input(0);
  require_rank(x, 2, "an input");
  const int64_t groups = node.integer("num_groups");
  return {normalize_groups(node, x, groups, node.opset() < 21 ? groups : x.dim(1))};
}

// Exporters write group normalisation as instance normalisation of an image reshaped to
// [batch, groups, the rest]. Working on the image itself keeps it channels-last.
Value image_behind(Value x) {
  if (!x.is(kReshape)) return x;
  const Value image = x.operand(0);
  const bool regrouped = image.rank() > 2 && identical(image.dim(0), x.dim(0)) &&
                         image.dim(1).is_constant() && x.dim(1).hint() > 0 &&
                         image.dim(1).hint() % x.dim(1).hint() == 0;
  return regrouped ? image : x;
}

Results lower_instance_norm(const OnnxNode& node) {
  const Value x = node.input(0);
  require_rank(x, 2, "an input");
  const int64_t groups = x.dim(1).pin();
  return {reshape(normalize_groups(node, image_behind(x), groups, groups), x.shape())};
}

Results lower_lp_normalization(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t p = node.integer("p", 2);
  if (p != 1 && p != 2) fail("p is {}, but must be 1 or 2", p);
  const Value total = reduce_sum(p == 1 ? abs(x) : x * x, {node.integer("axis", -1)});
  const Value nonzero = where(equal(total, 0), 1, total);
  return {x * (1 / (p == 1 ? nonzero : sqrt(nonzero)))};
}

Results lower_local_response_norm(const OnnxNode& node) {
  require_rank(node.input(0), 2, "an input");
  const Value x = channels_last(node.input(0));
  const int64_t size = node.integer("size");
  if (size < 1) fail("size is {}, but must be at least 1", size);
  const int64_t channels = x.dim(-1).pin();
  const int64_t before = std::min((size - 1) / 2, channels);
  const int64_t after = std::min(size / 2, channels);
  Dims starts(x.rank());
  Dims shape = x.shape();
  starts.back() = before;
  shape.back() = before + channels + after;
  const Value squares = pad(x * x, starts, shape, Shape(x.rank(), 1));
  Value total = slice_axis(squares, -1, 0, channels);
  for (int64_t shift = 1; shift <= before + after; ++shift) {
    total = total + slice_axis(squares, -1, shift, channels);
  }
  const Value base =
      total * (node.real("alpha", 1e-4) / static_cast<double>(size)) + node.real("bias", 1);
  return {channels_first(x * exp(log(base) * -node.real("beta", 0.75)))};
}

Results lower_mean_variance_norm(const OnnxNode& node) {
  const double epsilon = node.real("epsilon", 1e-9);
  const Shape axes = node.ints("axes", Shape{0, 2, 3});
  const Value centered = node.input(0) - reduce_mean(node.input(0), axes);
  return {centered / (sqrt(reduce_mean(centered * centered, axes)) + epsilon)};
}

const bool kAdded = add_lowerings({
    {"BatchNormalization", lower_batch_norm},
    {"GroupNormalization", lower_group_norm},
    {"InstanceNormalization", lower_instance_norm},
    {"LRN", lower_local_response_norm},
    {"LayerNormalization", lower_layer_norm},
    {"LpNormalization", lower_lp_normalization},
    {"MeanVarianceNormalization", lower_mean_variance_norm},
    {"RMSNormalization", lower_rms_norm},
    {"SimplifiedLayerNormalization", lower_rms_norm},
});

}  // namespace
}  // namespace onnxtrain
