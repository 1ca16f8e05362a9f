#include "ops/norm.h"

#include "base/error.h"
#include "onnx/node.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduce.h"

// ONNX's normalisations.
namespace onnxtrain {
namespace {

using namespace ops;

constexpr double kDefaultEpsilon = 1e-5;

Results lower_batch_norm(const OnnxNode& node) {
  Tracing& tracing = node.tracing();
  require_rank(node.input(0), 2, "an input");
  const Value x = move_axis(node.input(0), 1, -1);
  const auto per_channel = [&](int index) {
    require_shape(node.input(index), {x.dim(-1)}, "a value for each channel");
    return cast(node.input(index), x.dtype());
  };
  const double epsilon = node.real("epsilon", kDefaultEpsilon);
  const bool as_written = tracing.mode == Tracing::Mode::kAsWritten;
  const bool training = as_written
                            ? node.flag("training_mode", node.opset() < 14 && node.wants_output(1))
                            : tracing.statistics.contains(node.input(3).id());
  if (!training) {
    const Value y =
        normalize(x, per_channel(1), per_channel(2), per_channel(3), per_channel(4), epsilon);
    return {move_axis(y, -1, 1), node.input(3), node.input(4)};
  }

  const Dim rows = flatten(x, -1).dim(0);
  if (!as_written && holds_less(rows, 2)) {
    fail(
        "in training it needs more than one value for each channel, but its input is {}. Use a "
        "larger batch, or freeze this layer",
        to_string(node.input(0).shape()));
  }
  const BatchNormResult result = batch_norm(x, per_channel(1), per_channel(2), epsilon);
  // PyTorch tracks the unbiased variance, and ONNX the biased one.
  const bool unbiased = !as_written && node.model().written_by_pytorch();
  const Value correction =
      unbiased ? size_like(x, rows) / size_like(x, rows - 1) : scalar_like(x, 1);
  const double momentum = node.real("momentum", 0.9);
  const auto track = [&](int index, Value observed) {
    const auto state = tracing.statistics.find(node.input(index).id());
    const Value before = state == tracing.statistics.end() ? node.input(index) : state->second;
    const Value after = before * momentum + cast(observed, before.dtype()) * (1 - momentum);
    if (state != tracing.statistics.end()) state->second = after;
    return after;
  };
  return {move_axis(result.y, -1, 1), track(3, result.mean),
          track(4, result.variance * correction)};
}

// `x` with its axes from `axis` on merged into one.
Value merge_from(Value x, int64_t axis) {
  Dims shape(x.shape().begin(), x.shape().begin() + axis);
  shape.push_back(product(std::span(x.shape()).subspan(axis)));
  return reshape(x, shape);
}

Results lower_layer_norm(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t axis = checked_axis(node.integer("axis", -1), x.rank());
  const double epsilon = node.real("epsilon", kDefaultEpsilon);
  const Dims row(x.shape().begin() + axis, x.shape().end());
  const auto as_row = [&](Value values) { return merge_from(broadcast(values, row), 0); };
  const Value scale = node.input(1);
  const Value bias = node.has_input(2) ? node.input(2) : scalar_like(x, 0);
  // The kernel takes one scale and bias for all rows, but ONNX lets them differ by row.
  const bool shared = std::max(scale.rank(), bias.rank()) <= std::ssize(row);
  Value y = layer_norm(merge_from(x, axis), as_row(shared ? scale : scalar_like(x, 1)),
                       as_row(shared ? bias : scalar_like(x, 0)), epsilon);
  y = shared ? reshape(y, x.shape()) : reshape(y, x.shape()) * scale + bias;
  if (node.output_count() == 1) return {y};
  const Shape axes = axis_range(axis, x.rank());
  const Value mean = reduce_mean(x, axes);
  return {y, mean, 1 / sqrt(reduce_mean((x - mean) * (x - mean), axes) + epsilon)};
}

const bool kAdded = add_lowerings({
    {"BatchNormalization", lower_batch_norm},
    {"LayerNormalization", lower_layer_norm},
});

}  // namespace
}  // namespace onnxtrain
