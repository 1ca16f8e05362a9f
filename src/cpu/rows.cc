#include <cstring>

#include "cpu/accumulate.h"
#include "cpu/kernels.h"
#include "cpu/tasks.h"
#include "ops/elementwise.h"
#include "ops/norm.h"
#include "ops/softmax.h"

// The composites that work on one row at a time.
namespace onnxtrain::cpu {
namespace {

struct Rows {
  int64_t width;
  Tasks tasks;
  const RowLoops* loops = &row_loops();

  Rows(const Signature& signature, ThreadPool& pool)
      : width(signature.inputs[0].shape.back()),
        tasks(pool,
              element_count(
                  std::span(signature.inputs[0].shape).first(signature.inputs[0].rank() - 1)),
              signature.inputs[0].size() * 8) {}

  // Calls body(row, offset of the row, task).
  template <class Body>
  void for_each(const Body& body) const {
    tasks.run([&](Range rows, int64_t task) {
      for (int64_t row = rows.begin; row < rows.end; ++row) body(row, row * width, task);
    });
  }
};

Kernel prepare_softmax(const Signature& signature, ThreadPool& pool) {
  const bool zero_if_masked =
      static_cast<ops::MaskedRows>(signature.attrs().ints[0]) == ops::MaskedRows::kZero;
  return {[rows = Rows(signature, pool), zero_if_masked](Buffers buffers, std::byte*) {
    rows.for_each([&](int64_t, int64_t at, int64_t) {
      rows.loops->softmax(buffers.in<float>(0) + at, buffers.out<float>() + at, rows.width,
                          zero_if_masked);
    });
  }};
}

Kernel prepare_softmax_grad(const Signature& signature, ThreadPool& pool) {
  return {[rows = Rows(signature, pool)](Buffers buffers, std::byte*) {
    rows.for_each([&](int64_t, int64_t at, int64_t) {
      rows.loops->softmax_grad(buffers.in<float>(0) + at, buffers.in<float>(1) + at,
                               buffers.out<float>() + at, rows.width);
    });
  }};
}

Kernel prepare_log_softmax(const Signature& signature, ThreadPool& pool) {
  return {[rows = Rows(signature, pool)](Buffers buffers, std::byte*) {
    rows.tasks.run([&](Range part, int64_t) {
      const int64_t at = part.begin * rows.width;
      rows.loops->log_softmax(buffers.in<float>(0) + at, buffers.out<float>() + at, part.size(),
                              rows.width);
    });
  }};
}

Kernel prepare_layer_norm(const Signature& signature, ThreadPool& pool) {
  const auto epsilon = static_cast<float>(signature.attrs().floats[0]);
  return {[rows = Rows(signature, pool), epsilon](Buffers buffers, std::byte*) {
    rows.for_each([&](int64_t row, int64_t at, int64_t) {
      rows.loops->layer_norm({buffers.in<float>(0) + at, buffers.in<float>(1), rows.width},
                             buffers.in<float>(2), epsilon, buffers.out<float>(0) + at,
                             buffers.out<float>(1) + row, buffers.out<float>(2) + row);
    });
  }};
}

Kernel prepare_rms_norm(const Signature& signature, ThreadPool& pool) {
  const auto epsilon = static_cast<float>(signature.attrs().floats[0]);
  return {[rows = Rows(signature, pool), epsilon](Buffers buffers, std::byte*) {
    rows.for_each([&](int64_t row, int64_t at, int64_t) {
      rows.loops->rms_norm({buffers.in<float>(0) + at, buffers.in<float>(1), rows.width}, epsilon,
                           buffers.out<float>(0) + at, buffers.out<float>(1) + row);
    });
  }};
}

// Each task sums the gradients of the scale, and of the bias if there is one, for its own rows.
template <bool kCentered>
Kernel prepare_norm_grad(const Signature& signature, ThreadPool& pool) {
  constexpr int64_t kSums = kCentered ? 2 : 1;
  const Rows rows(signature, pool);
  const int64_t stride = padded_floats(rows.width);
  const int64_t scratch_bytes = float_bytes(rows.tasks.count() * kSums * stride);
  return {[=, add = Accumulate(ops::kAdd)](Buffers buffers, std::byte* scratch) {
            auto* sums = static_cast<float*>(std::memset(scratch, 0, scratch_bytes));
            rows.for_each([&](int64_t row, int64_t at, int64_t task) {
              const NormRow x{buffers.in<float>(1) + at, buffers.in<float>(2), rows.width};
              const float* g = buffers.in<float>(0) + at;
              float* dx = buffers.out<float>(0) + at;
              float* own = sums + task * kSums * stride;
              if constexpr (kCentered) {
                rows.loops->layer_norm_grad(x, g, buffers.in<float>(3)[row],
                                            buffers.in<float>(4)[row], dx, own, own + stride);
              } else {
                rows.loops->rms_norm_grad(x, g, buffers.in<float>(3)[row], dx, own);
              }
            });
            for (int64_t task = 1; task < rows.tasks.count(); ++task)
              add(sums, sums + task * kSums * stride, kSums * stride);
            for (int64_t i = 0; i < kSums; ++i)
              std::copy_n(sums + i * stride, rows.width, buffers.out<float>(1 + i));
          },
          scratch_bytes};
}

// Each loop reads an element of its full-sized inputs before it writes that of its first output.
bool overwrites_rows(const Node& node, int output, int input) {
  return output == 0 && identical(node.inputs[input].shape(), node.types[0].shape);
}

const bool kAdded = add_kernels({
    {.op = ONNXTRAIN_FOR_OP(kSoftmax),
     .prepare = prepare_softmax,
     .may_overwrite = overwrites_rows},
    {.op = ONNXTRAIN_FOR_OP(kSoftmaxGrad),
     .prepare = prepare_softmax_grad,
     .may_overwrite = overwrites_rows},
    {.op = ONNXTRAIN_FOR_OP(kLogSoftmax),
     .prepare = prepare_log_softmax,
     .may_overwrite = overwrites_rows},
    {.op = ONNXTRAIN_FOR_OP(kLayerNorm),
     .prepare = prepare_layer_norm,
     .may_overwrite = overwrites_rows},
    {.op = ONNXTRAIN_FOR_OP(kLayerNormGrad),
     .prepare = prepare_norm_grad<true>,
     .may_overwrite = overwrites_rows},
    {.op = ONNXTRAIN_FOR_OP(kRmsNorm),
     .prepare = prepare_rms_norm,
     .may_overwrite = overwrites_rows},
    {.op = ONNXTRAIN_FOR_OP(kRmsNormGrad),
     .prepare = prepare_norm_grad<false>,
     .may_overwrite = overwrites_rows},
});

}  // namespace
}  // namespace onnxtrain::cpu
