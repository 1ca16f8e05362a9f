#include "ops/random.h"

#include <cmath>

#include "base/error.h"
#include "base/random.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/movement.h"

namespace onnxtrain::ops {
namespace {

Dims shape_and_strides(const Dims& shape) {
  Dims dims = shape;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    dims.push_back(product(std::span(shape).subspan(axis + 1)));
  }
  return dims;
}

// Applies an op to `first` and then all that a dropout reads besides its array.
Value apply_like(const Op& op, Values first, const Values& dropout_inputs, const Attrs& attrs) {
  first.insert(first.end(), dropout_inputs.begin() + 1, dropout_inputs.end());
  return first[0].graph().apply(op, first, attrs)[0];
}

Value apply_before_transpose(const Values& inputs, const Attrs& attrs, const Type& /*type*/) {
  const Value x = inputs[0];
  if (!x.is(kTranspose)) return {};
  const Shape& order = x.node().attrs.ints;
  Attrs moved = attrs;
  for (int axis = 0; axis < x.rank(); ++axis) {
    moved.dims[order[axis]] = attrs.dims[axis];
    moved.dims[x.rank() + order[axis]] = attrs.dims[x.rank() + axis];
  }
  if (attrs.ints.size() > 1) moved.ints[1] = order[attrs.ints[1]];
  return transpose(apply_like(kDropout, {x.operand(0)}, inputs, moved), order);
}

}  // namespace

const Op& kUniform = define({
    .name = "uniform",
    .infer = [](const Values&, const Attrs& attrs) -> Types {
      return {{DType::kFloat32,
               Dims(attrs.dims.begin(), attrs.dims.begin() + std::ssize(attrs.dims) / 2)}};
    },
    .evaluate =
        [](const Signature& signature, Buffers buffers) {
          const uint64_t key = derive_key(*buffers.in<uint64_t>(0), signature.attrs().ints[0]);
          const RandomPositions positions(signature);
          positions.for_each_run(
              0, signature.outputs[0].size(), buffers.in<int64_t>(signature.inputs.size() - 1),
              [&](int64_t position, int64_t to, int64_t count) {
                for (int64_t i = 0; i < count; ++i)
                  buffers.out<float>()[to + i] = uniform_at(key, position + i * positions.step());
              });
        },
    .example = [](Sampler& s) -> Values {
      return {uniform(s.indices({}, 1000), s.pick(0, 9), {s.size(), s.size()})};
    },
});

const Op& kDropout = define({
    .name = "dropout",
    .infer = [](const Values& inputs, const Attrs&) -> Types {
      require_float(inputs[0]);
      return {inputs[0].type()};
    },
    .gradient = [](const Backward& backward) -> Values {
      return {apply_like(kDropout, {backward.gradient()}, backward.node.inputs, backward.attrs())};
    },
    .decompose = [](const Values& inputs, const Attrs& attrs) -> Values {
      const double rate = attrs.floats[0];
      const Value draws =
          apply_like(kUniform, {}, inputs, {.ints = attrs.ints, .dims = attrs.dims});
      // The greatest draw below the rate. Comparing by subtraction keeps the chain in floats.
      const double dropped =
          (std::ceil(static_cast<float>(rate) / kRandomBitsToUnit) - 1.0) * kRandomBitsToUnit;
      const Value margin = cast(draws - dropped, inputs[0].dtype());
      return {where_positive(margin, inputs[0] * (rate < 1 ? 1 / (1 - rate) : 0))};
    },
    .simplify = apply_before_transpose,
    .example = [](Sampler& s) -> Values {
      const Value x = move_axis(s.floats({2, s.size(), s.size()}), s.pick(0, 2), -1);
      const Value key = s.indices({}, 1000);
      if (s.pick(0, 1) == 0) return {dropout(x, 0.3, key, s.pick(0, 9))};
      const int64_t axis = s.pick(0, 2);
      return x.graph().apply(
          kDropout, {x, key, s.indices({x.dim(axis).hint()}, 1000)},
          {.ints = {s.pick(0, 9), axis}, .dims = shape_and_strides(x.shape()), .floats = {0.3}});
    },
});

Value uniform(Value key, int64_t stream, const Dims& shape) {
  return key.graph().apply(kUniform, {key},
                           {.ints = {stream}, .dims = shape_and_strides(shape)})[0];
}

Value dropout(Value x, double rate, Value key, int64_t stream) {
  return dropout_of_part(x, rate, key, stream, x.shape());
}

Value dropout_of_part(Value x, double rate, Value key, int64_t stream, const Dims& whole) {
  if (!(rate >= 0 && rate <= 1)) fail("the dropout rate is {}, but must be from 0 to 1", rate);
  if (rate == 0) return x;
  Dims dims = shape_and_strides(whole);
  std::ranges::copy(x.shape(), dims.begin());
  return x.graph().apply(kDropout, {x, key}, {.ints = {stream}, .dims = dims, .floats = {rate}})[0];
}

RandomPositions::RandomPositions(const Signature& signature) {
  const Layout& output = signature.outputs[0];
  Shape strides(signature.dims.begin() + output.rank(), signature.dims.end());
  if (signature.attrs().ints.size() > 1 && output.size() > 0) {
    const int64_t axis = signature.attrs().ints[1];
    tokens_ = output.shape[axis];
    token_stride_ = std::exchange(strides[axis], 0);
    row_size_ = output.strides[axis];
  }
  walk_ = {output.shape, strides, output.strides};
}

}  // namespace onnxtrain::ops
