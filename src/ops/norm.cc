#include "ops/norm.h"

#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduce.h"

namespace onnxtrain::ops {
namespace {

Type checked_input(const Values& inputs) {
  const Value x = inputs[0];
  require_float(x);
  require_shape(inputs[1], {x.dim(-1)}, "a scale");
  require_shape(inputs[2], {x.dim(-1)}, "a bias");
  return {common_dtype(inputs), x.shape()};
}

Shape row_axes(Value x) { return axis_range(0, x.rank() - 1); }

Value per_column(Value sums) { return reshape(sums, {sums.dim(-1)}); }

Values decompose_layer_norm(const Values& inputs, const Attrs& attrs) {
  const Value mean = reduce_mean(inputs[0], {-1});
  const Value centered = inputs[0] - mean;
  const Value inverse_deviation =
      1 / sqrt(reduce_mean(centered * centered, {-1}) + attrs.floats[0]);
  return {centered * inverse_deviation * inputs[1] + inputs[2], mean, inverse_deviation};
}

Values decompose_layer_norm_grad(const Values& inputs, const Attrs& /*attrs*/) {
  const Value g = inputs[0];
  const Value inverse_deviation = inputs[4];
  const Value normalized = (inputs[1] - inputs[3]) * inverse_deviation;
  const Value scaled = g * inputs[2];
  const Value along_output = normalized * reduce_mean(scaled * normalized, {-1});
  return {(scaled - reduce_mean(scaled, {-1}) - along_output) * inverse_deviation,
          sum_to(g * normalized, {g.dim(-1)}), sum_to(g, {g.dim(-1)})};
}

Values decompose_batch_norm(const Values& inputs, const Attrs& attrs) {
  const Value x = inputs[0];
  const Value mean = per_column(reduce_mean(x, row_axes(x)));
  // Written as mean - x, or this sweep would store the x - mean that the next one uses.
  const Value variance = per_column(reduce_mean((mean - x) * (mean - x), row_axes(x)));
  return {normalize(x, inputs[1], inputs[2], mean, variance, attrs.floats[0]), mean, variance};
}

// Two sweeps over the image: one for both sums, and one for the result.
Values batch_norm_gradient(const Backward& backward) {
  const Value x = backward.input(0);
  const Value g = backward.gradient();
  const Value mean = backward.output(1);
  const Value sum = reduce_sum(g, row_axes(x));
  const Value centered_sum = reduce_sum(g * (x - mean), row_axes(x));

  const Value rows = size_like(x, flatten(x, -1).dim(0));
  const Value inverse_deviation = 1 / sqrt(backward.output(2) + backward.attrs().floats[0]);
  const Value bias_gradient = per_column(sum);
  const Value scale_gradient = per_column(centered_sum) * inverse_deviation;
  const Value slope = scale_gradient * inverse_deviation / rows;
  const Value offset = bias_gradient / rows;
  const Value gain = backward.input(1) * inverse_deviation;
  // Written as mean - x, or the first sweep would store its x - mean for this one.
  return {(g - offset + (mean - x) * slope) * gain, scale_gradient, bias_gradient};
}

Values sample_inputs(Sampler& sampler) {
  const Shape shape{3, sampler.size(), sampler.size()};
  return {sampler.floats(shape), sampler.floats({shape[2]}), sampler.floats({shape[2]})};
}

}  // namespace

const Op& kLayerNorm = define({
    .name = "layer_norm",
    .infer = [](const Values& inputs, const Attrs&) -> Types {
      Type statistic = checked_input(inputs);
      statistic.shape.back() = 1;
      return {inputs[0].type(), statistic, statistic};
    },
    .gradient =
        [](const Backward& backward) {
          return backward.node.graph->apply(
              kLayerNormGrad, {backward.gradient(), backward.input(0), backward.input(1),
                               backward.output(1), backward.output(2)});
        },
    .decompose = decompose_layer_norm,
    .example = [](Sampler& s) -> Values {
      const Values inputs = sample_inputs(s);
      return {layer_norm(inputs[0], inputs[1], inputs[2], 1e-2)};
    },
});

const Op& kLayerNormGrad = define({
    .name = "layer_norm_grad",
    .infer = [](const Values& inputs, const Attrs&) -> Types {
      return {inputs[1].type(), inputs[2].type(), inputs[2].type()};
    },
    .decompose = decompose_layer_norm_grad,
    .example =
        [](Sampler& s) {
          const Shape shape{s.size(), s.size()};
          const Values inputs{s.floats(shape), s.floats(shape), s.floats({shape[1]}),
                              s.floats({shape[0], 1}), s.floats({shape[0], 1}, 0.5, 2)};
          return inputs[0].graph().apply(kLayerNormGrad, inputs);
        },
});

const Op& kBatchNorm = define({
    .name = "batch_norm",
    .infer = [](const Values& inputs, const Attrs&) -> Types {
      return {checked_input(inputs), inputs[1].type(), inputs[1].type()};
    },
    .gradient = batch_norm_gradient,
    .decompose = decompose_batch_norm,
    .example = [](Sampler& s) -> Values {
      const Values inputs = sample_inputs(s);
      return {batch_norm(inputs[0], inputs[1], inputs[2], 1e-2).y};
    },
});

Value layer_norm(Value x, Value scale, Value bias, double epsilon) {
  return x.graph().apply(kLayerNorm, {x, scale, bias}, {.floats = {epsilon}})[0];
}

BatchNormResult batch_norm(Value x, Value scale, Value bias, double epsilon) {
  const Values outputs = x.graph().apply(kBatchNorm, {x, scale, bias}, {.floats = {epsilon}});
  return {outputs[0], outputs[1], outputs[2]};
}

Value normalize(Value x, Value scale, Value bias, Value mean, Value variance, double epsilon) {
  const Value gain = scale / sqrt(variance + epsilon);
  return (x - mean) * gain + bias;
}

}  // namespace onnxtrain::ops
