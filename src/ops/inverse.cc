#include "ops/inverse.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/movement.h"

namespace onnxtrain::ops {
namespace {

// Gauss-Jordan elimination with row exchanges. It uses up `a`, and returns its determinant.
template <class T>
T invert(T* a, T* inverse, int64_t n) {
  for (int64_t i = 0; i < n * n; ++i) inverse[i] = i % (n + 1) == 0 ? 1 : 0;
  T determinant = 1;
  for (int64_t k = 0; k < n; ++k) {
    int64_t best = k;
    for (int64_t i = k; i < n; ++i)
      best = std::abs(a[i * n + k]) > std::abs(a[best * n + k]) ? i : best;
    const T pivot = a[best * n + k];
    if (determinant != 0) determinant *= best == k ? pivot : -pivot;
    for (T* matrix : {inverse, a}) {
      if (best != k) std::swap_ranges(matrix + k * n, matrix + (k + 1) * n, matrix + best * n);
      for (int64_t j = 0; j < n; ++j) matrix[k * n + j] /= pivot;
    }
    for (int64_t i = 0; i < n; ++i) {
      const T factor = a[i * n + k];
      for (int64_t j = 0; i != k && j < n; ++j) {
        a[i * n + j] -= factor * a[k * n + j];
        inverse[i * n + j] -= factor * inverse[k * n + j];
      }
    }
  }
  return determinant;
}

}  // namespace

const Op& kInvert = define({
    .name = "invert",
    .infer = [](const Values& inputs, const Attrs&) -> Types {
      const Value x = inputs[0];
      require_float(x);
      require_rank(x, 2, "matrices");
      if (!holds_equal(x.dim(-1), x.dim(-2)))
        fail("needs square matrices, but got {}", to_string(x.shape()));
      return {{x.dtype(), Dims(x.shape().begin(), x.shape().end() - 2)}, x.type(), x.type()};
    },
    .gradient = [](const Backward& backward) -> Values {
      const Value transposed = swap_last_axes(backward.output(1));
      Value total = full_like(transposed, 0);
      if (const Value g = backward.gradients[0])
        total = unsqueeze(unsqueeze(g * backward.output(0), -1), -1) * transposed;
      if (const Value g = backward.gradients[1])
        total = total - matmul(transposed, matmul(g, transposed));
      return {total};
    },
    .evaluate =
        [](const Signature& signature, Buffers buffers) {
          const int64_t n = signature.inputs[0].shape.back();
          visit_float(signature.inputs[0].dtype, [&]<class T>(T) {
            std::copy_n(buffers.in<T>(0), signature.inputs[0].size(), buffers.out<T>(2));
            for (int64_t i = 0, count = signature.outputs[0].size(); i < count; ++i) {
              buffers.out<T>(0)[i] =
                  invert(buffers.out<T>(2) + i * n * n, buffers.out<T>(1) + i * n * n, n);
            }
          });
        },
    .example = [](Sampler& s) -> Values {
      const Value noise = s.floats({2, 3, 3}, -0.3, 0.3);
      const Tensor cycle({3, 3}, std::vector<double>{0, 2, 0, 0, 0, 2, 2, 0, 0});
      const Values outputs =
          noise.graph().apply(kInvert, {noise + constant(noise.graph(), cycle.to(noise.dtype()))});
      return {outputs[0], outputs[1]};
    },
});

Value determinant(Value matrices) { return matrices.graph().apply(kInvert, {matrices})[0]; }

}  // namespace onnxtrain::ops
