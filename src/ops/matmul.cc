#include "ops/matmul.h"

#include "base/error.h"
#include "ops/checks.h"
#include "ops/movement.h"
#include "ops/reduce.h"

namespace onnxtrain::ops {
namespace {

Dims batch_of(Value matrices) { return {matrices.shape().begin(), matrices.shape().end() - 2}; }

Value with_batch(Value matrices, Dims batch) {
  batch.insert(batch.end(), {matrices.dim(-2), matrices.dim(-1)});
  return broadcast(matrices, batch);
}

Types infer(const Values& inputs, const Attrs& /*attrs*/) {
  const Value a = inputs[0];
  const Value b = inputs[1];
  if (!holds_equal(a.dim(-1), b.dim(-2))) {
    fail("cannot multiply {} by {}: the inner sizes differ", to_string(a.shape()),
         to_string(b.shape()));
  }
  if (inputs.size() > 2) require_shape(inputs[2], {b.dim(-1)}, "a bias");
  Dims shape = a.shape();
  shape.back() = b.dim(-1);
  return {{common_dtype(inputs), shape}};
}

// left x right as the gradient of `input`. If that is a transpose which moved the last axis, the
// product is made transposed too, so that its rows are contiguous once the transposes cancel.
Value product_for(Value input, Value left, Value right) {
  if (input.is(kTranspose) && input.node().attrs.ints.back() != input.rank() - 1 &&
      left.rank() == right.rank()) {
    return swap_last_axes(matmul(swap_last_axes(right), swap_last_axes(left)));
  }
  return matmul(left, right);
}

Values gradient(const Backward& backward) {
  const Value a = backward.input(0);
  const Value b = backward.input(1);
  const Value g = backward.gradient();
  Values gradients(backward.wanted.size());
  // The bias comes first, so that its sum fuses with whatever makes g.
  if (gradients.size() > 2 && backward.wanted[2]) gradients[2] = sum_to(g, {b.dim(-1)});
  if (backward.wanted[1]) {
    gradients[1] = b.rank() == 2 ? product_for(b, swap_last_axes(flatten(a, -1)), flatten(g, -1))
                                 : product_for(b, swap_last_axes(a), g);
  }
  if (backward.wanted[0]) gradients[0] = product_for(a, g, swap_last_axes(b));
  return gradients;
}

template <class T>
void multiply(const Signature& signature, Buffers buffers) {
  using Total = std::conditional_t<std::is_floating_point_v<T>, double, T>;
  const Shape& a_shape = signature.inputs[0].shape;
  const int64_t m = a_shape[a_shape.size() - 2];
  const int64_t k = a_shape.back();
  const int64_t n = signature.outputs[0].shape.back();
  const int64_t rows = element_count(std::span(a_shape).first(a_shape.size() - 1));
  const int64_t b_stride = signature.inputs[1].rank() == 2 ? 0 : k * n;
  for (int64_t row = 0; row < rows; ++row) {
    const T* a = buffers.in<T>(0) + row * k;
    const T* b = buffers.in<T>(1) + row / m * b_stride;
    for (int64_t column = 0; column < n; ++column) {
      Total total = signature.inputs.size() > 2 ? buffers.in<T>(2)[column] : T{0};
      for (int64_t i = 0; i < k; ++i) total += static_cast<Total>(a[i]) * b[i * n + column];
      buffers.out<T>()[row * n + column] = static_cast<T>(total);
    }
  }
}

Values example(Sampler& s) {
  const auto matrices = [&](Shape shape, int64_t rows, int64_t columns) {
    const bool transposed = s.pick(0, 1) == 0;
    shape.insert(shape.end(), {transposed ? columns : rows, transposed ? rows : columns});
    return transposed ? swap_last_axes(s.floats(shape)) : s.floats(shape);
  };
  const Shape batch(s.pick(0, 2), 2);
  const int64_t k = s.size() * s.pick(1, 8);
  const Value a = matrices(batch, s.size(), k);
  Values inputs{a, matrices(s.pick(0, 1) == 0 ? batch : Shape(), k, s.size())};
  if (s.pick(0, 1) == 0) inputs.push_back(s.floats({inputs[1].dim(-1).hint()}));
  return a.graph().apply(kMatMul, inputs);
}

}  // namespace

const Op& kMatMul = define({
    .name = "matmul",
    .infer = infer,
    .gradient = gradient,
    .evaluate =
        [](const Signature& signature, Buffers buffers) {
          visit_number(signature.outputs[0].dtype,
                       [&]<class T>(T) { multiply<T>(signature, buffers); });
        },
    .rounds_operands = true,
    .flops =
        [](const Signature& signature) {
          return product_flops(signature.outputs[0].size(), signature.inputs[0].shape.back());
        },
    .example = example,
});

Value matmul(Value a, Value b) {
  require_rank(a, 1, "a left operand");
  require_rank(b, 1, "a right operand");
  if (b.rank() == 1) return squeeze(matmul(a, unsqueeze(b, 1)), {-1});
  if (a.rank() == 1) return squeeze(matmul(unsqueeze(a, 0), b), {-2});
  if (b.rank() > 2) {
    const Dims batch = broadcast_shapes(batch_of(a), batch_of(b));
    a = with_batch(a, batch);
    b = with_batch(b, batch);
  }
  return a.graph().apply(kMatMul, {a, b})[0];
}

}  // namespace onnxtrain::ops
