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

// A norm's input. If it is held in 16 bits, each task widens a row at a time.
class NormInput {
 public:
  NormInput(const Signature& signature, int index, const Rows& rows)
      : index_(index),
        width_(rows.width),
        half_(is_half(signature.inputs[index].dtype) ? &half_loops(signature.inputs[index].dtype)
                                                     : nullptr),
        tasks_(rows.tasks.count()) {}

  int64_t scratch_bytes() const {
    return half_ == nullptr ? 0 : float_bytes(tasks_ * padded_floats(width_));
  }

  // The scale is the next input.
  NormRow row(Buffers buffers, int64_t at, std::byte* scratch, int64_t task) const {
    const float* scale = buffers.in<float>(index_ + 1);
    if (half_ == nullptr) return {buffers.in<float>(index_) + at, scale, width_};
    float* wide = reinterpret_cast<float*>(scratch) + task * padded_floats(width_);
    half_->widen(buffers.in<uint16_t>(index_) + at, wide, width_);
    return {wide, scale, width_};
  }

 private:
  int index_;
  int64_t width_;
  const HalfLoops* half_;
  int64_t tasks_;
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

template <bool kCentered>
Kernel prepare_norm(const Signature& signature, ThreadPool& pool) {
  const auto epsilon = static_cast<float>(signature.attrs().floats[0]);
  const Rows rows(signature, pool);
  const NormInput input(signature, 0, rows);
  return {[=](Buffers buffers, std::byte* scratch) {
            rows.for_each([&](int64_t row, int64_t at, int64_t task) {
              const NormRow x = input.row(buffers, at, scratch, task);
              float* y = buffers.out<float>(0) + at;
              if constexpr (kCentered) {
                rows.loops->layer_norm(x, buffers.in<float>(2), epsilon, y,
                                       buffers.out<float>(1) + row, buffers.out<float>(2) + row);
              } else {
                rows.loops->rms_norm(x, epsilon, y, buffers.out<float>(1) + row);
              }
            });
          },
          input.scratch_bytes()};
}

// Each task sums the gradients of the scale, and of the bias if there is one, for its own rows.
template <bool kCentered>
Kernel prepare_norm_grad(const Signature& signature, ThreadPool& pool) {
  constexpr int64_t kSums = kCentered ? 2 : 1;
  const Rows rows(signature, pool);
  const int64_t stride = padded_floats(rows.width);
  const int64_t sum_bytes = float_bytes(rows.tasks.count() * kSums * stride);
  const NormInput input(signature, 1, rows);
  return {[=, add = Accumulate(ops::kAdd)](Buffers buffers, std::byte* scratch) {
            auto* sums = static_cast<float*>(std::memset(scratch, 0, sum_bytes));
            rows.for_each([&](int64_t row, int64_t at, int64_t task) {
              const NormRow x = input.row(buffers, at, scratch + sum_bytes, task);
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
          sum_bytes + input.scratch_bytes()};
}

// Each loop reads an element of its full-sized inputs before it writes that of its first output.
bool overwrites_rows(const Node& node, int output, int input) {
  return output == 0 && identical(node.inputs[input].shape(), node.types[0].shape);
}

template <int kInput>
bool is_input(const Node& /*node*/, int input) {
  return input == kInput;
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
     .prepare = prepare_norm<true>,
     .may_overwrite = overwrites_rows,
     .reads_16_bits = is_input<0>},
    {.op = ONNXTRAIN_FOR_OP(kLayerNormGrad),
     .prepare = prepare_norm_grad<true>,
     .may_overwrite = overwrites_rows,
     .reads_16_bits = is_input<1>},
    {.op = ONNXTRAIN_FOR_OP(kRmsNorm),
     .prepare = prepare_norm<false>,
     .may_overwrite = overwrites_rows,
     .reads_16_bits = is_input<0>},
    {.op = ONNXTRAIN_FOR_OP(kRmsNormGrad),
     .prepare = prepare_norm_grad<false>,
     .may_overwrite = overwrites_rows,
     .reads_16_bits = is_input<1>},
});

}  // namespace
}  // namespace onnxtrain::cpu
