#include "cpu/depthwise.h"

#include <cstring>

#include "cpu/accumulate.h"
#include "cpu/tap_sweep.h"
#include "ops/elementwise.h"

namespace onnxtrain::cpu {
namespace {

TapSweep sweep_for(const Signature& signature, bool transposed, ThreadPool& pool) {
  const Shape& images = signature.inputs[0].shape;
  ops::WindowSizes window(signature);
  window.groups = images.back();
  return {Stencil::of(window, 1, transposed), images[0], {images.back(), images.back()}, pool};
}

}  // namespace

Kernel prepare_depthwise(const Signature& signature, bool transposed, ThreadPool& pool) {
  TapSweep sweep = sweep_for(signature, transposed, pool);
  const int64_t scratch_bytes = sweep.scratch_bytes();
  return {[sweep = std::move(sweep), inputs = signature.inputs.size(),
           depthwise = tap_loops().depthwise](Buffers buffers, std::byte* scratch) {
            const float* weights = inputs > 1 ? buffers.in<float>(1) : nullptr;
            const float* bias = inputs > 2 ? buffers.in<float>(2) : nullptr;
            sweep.for_each_run(scratch, [&](const TapRun& run, int64_t x, int64_t y, int64_t) {
              depthwise(run, buffers.in<float>(0) + x, weights, bias, buffers.out<float>() + y);
            });
          },
          scratch_bytes};
}

// Each task sums the gradient for its own lines.
Kernel prepare_depthwise_weight_grad(const Signature& signature, ThreadPool& pool) {
  TapSweep sweep = sweep_for(signature, /*transposed=*/false, pool);
  const int64_t size = signature.outputs[0].size();
  const int64_t stride = padded_floats(size);
  const int64_t sums_bytes = float_bytes(sweep.tasks() * stride);
  const int64_t scratch_bytes = sums_bytes + sweep.scratch_bytes();
  return {[=, sweep = std::move(sweep), add = Accumulate(ops::kAdd),
           weight_grad = tap_loops().depthwise_weight_grad](Buffers buffers, std::byte* scratch) {
            auto* sums = static_cast<float*>(std::memset(scratch, 0, sums_bytes));
            sweep.for_each_run(scratch + sums_bytes,
                               [&](const TapRun& run, int64_t x, int64_t y, int64_t task) {
                                 weight_grad(run, buffers.in<float>(0) + x,
                                             buffers.in<float>(1) + y, sums + task * stride);
                               });
            std::copy_n(sums, size, buffers.out<float>());
            for (int64_t task = 1; task < sweep.tasks(); ++task)
              add(buffers.out<float>(), sums + task * stride, size);
          },
          scratch_bytes};
}

}  // namespace onnxtrain::cpu
