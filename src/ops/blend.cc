#include "ops/blend.h"

#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduce.h"

namespace onnxtrain::ops {
namespace {

Value table_grad(Value y, Value places, Value weights, int64_t axis, const Dims& shape) {
  return y.graph().apply(kBlendTableGrad, {y, places, weights}, {.ints = {axis}, .dims = shape})[0];
}

Value weight_grad(Value table, Value places, Value y, int64_t axis) {
  return y.graph().apply(kBlendWeightGrad, {table, places, y}, {.ints = {axis}})[0];
}

Dims blended_shape(Dims table, Value places, int64_t axis) {
  table.insert(table.erase(table.begin() + axis), places.shape().begin() + 1, places.shape().end());
  return table;
}

// The weights with an axis of size one for each axis of the table after `axis`.
Value over_rows(Value weights, const Dims& table, int64_t axis) {
  Dims shape = weights.shape();
  shape.resize(shape.size() + table.size() - axis - 1, 1);
  return reshape(weights, shape);
}

Values decompose_blend(const Values& inputs, const Attrs& attrs) {
  const int64_t axis = attrs.ints[0];
  const Value terms =
      gather(inputs[0], inputs[1], axis) * over_rows(inputs[2], inputs[0].shape(), axis);
  return {squeeze(reduce_sum(terms, {axis}), {axis})};
}

Values decompose_table_grad(const Values& inputs, const Attrs& attrs) {
  const int64_t axis = attrs.ints[0];
  const Value terms = unsqueeze(inputs[0], axis) * over_rows(inputs[2], attrs.dims, axis);
  return {scatter_add(terms, inputs[1], axis, attrs.dims)};
}

Values decompose_weight_grad(const Values& inputs, const Attrs& attrs) {
  const int64_t axis = attrs.ints[0];
  const Value places = inputs[1];
  const Value terms = gather(inputs[0], places, axis) * unsqueeze(inputs[2], axis);
  return {
      reshape(sum_to(terms, over_rows(places, inputs[0].shape(), axis).shape()), places.shape())};
}

struct BlendSample {
  int64_t axis;
  Shape table;
  Value places;
  Shape weights, y;

  explicit BlendSample(Sampler& s)
      : axis(s.pick(0, 2)),
        table{3, s.size(), s.size()},
        places(s.indices({s.pick(1, 4), 2, s.size()}, table[axis])),
        weights(hints(places.shape())),
        y(hints(blended_shape(to_dims(table), places, axis))) {}
};

}  // namespace

const Op& kBlend = define({
    .name = "blend",
    .infer = [](const Values& inputs, const Attrs& attrs) -> Types {
      require_float(inputs[0]);
      require_shape(inputs[2], inputs[1].shape(), "weights");
      return {{common_dtype({inputs[0], inputs[2]}),
               blended_shape(inputs[0].shape(), inputs[1], attrs.ints[0])}};
    },
    .gradient = [](const Backward& backward) -> Values {
      const int64_t axis = backward.attrs().ints[0];
      const Value table = backward.input(0);
      const Value places = backward.input(1);
      const Value g = backward.gradient();
      return {table_grad(g, places, backward.input(2), axis, table.shape()),
              {},
              weight_grad(table, places, g, axis)};
    },
    .decompose = decompose_blend,
    .example = [](Sampler& s) -> Values {
      const BlendSample sample(s);
      return {blend(s.floats(sample.table), sample.places, s.floats(sample.weights), sample.axis)};
    },
});

const Op& kBlendTableGrad = define({
    .name = "blend_table_grad",
    .infer = [](const Values& inputs, const Attrs& attrs) -> Types {
      return {{inputs[0].dtype(), attrs.dims}};
    },
    .gradient = [](const Backward& backward) -> Values {
      const int64_t axis = backward.attrs().ints[0];
      const Value places = backward.input(1);
      const Value g = backward.gradient();
      return {blend(g, places, backward.input(2), axis),
              {},
              weight_grad(g, places, backward.input(0), axis)};
    },
    .decompose = decompose_table_grad,
    .example = [](Sampler& s) -> Values {
      const BlendSample sample(s);
      return {table_grad(s.floats(sample.y), sample.places, s.floats(sample.weights), sample.axis,
                         to_dims(sample.table))};
    },
});

const Op& kBlendWeightGrad = define({
    .name = "blend_weight_grad",
    .infer = [](const Values& inputs, const Attrs&) -> Types {
      return {{inputs[0].dtype(), inputs[1].shape()}};
    },
    .gradient = [](const Backward& backward) -> Values {
      const int64_t axis = backward.attrs().ints[0];
      const Value table = backward.input(0);
      const Value places = backward.input(1);
      const Value g = backward.gradient();
      return {table_grad(backward.input(2), places, g, axis, table.shape()),
              {},
              blend(table, places, g, axis)};
    },
    .decompose = decompose_weight_grad,
    .example = [](Sampler& s) -> Values {
      const BlendSample sample(s);
      return {weight_grad(s.floats(sample.table), sample.places, s.floats(sample.y), sample.axis)};
    },
});

Value blend(Value table, Value places, Value weights, int64_t axis) {
  return table.graph().apply(kBlend, {table, places, weights},
                             {.ints = {checked_axis(axis, table.rank())}})[0];
}

}  // namespace onnxtrain::ops
