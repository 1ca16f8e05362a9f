#include "ops/matmul.h"

#include "cpu/gemm.h"
#include "cpu/kernels.h"

namespace onnxtrain::cpu {
namespace {

struct MatMulLayout {
  Gemm::Sizes sizes{};
  Matrix a{}, b{};  // Strides only.
  StridedWalk a_batches, b_batches;
  LeftAccess access = LeftAccess::kInPlace;
  DType result;

  explicit MatMulLayout(const Signature& signature) : result(signature.outputs[0].dtype) {
    const Layout& left = signature.inputs[0];
    const Layout& right = signature.inputs[1];
    const Shape batch(left.shape.begin(), left.shape.end() - 2);
    sizes = {element_count(batch), left.shape.end()[-2], right.shape.back(), left.shape.back()};
    a = {nullptr, left.strides.end()[-2], left.strides.back(), is_half(left.dtype)};
    b = {nullptr, right.strides.end()[-2], right.strides.back(), is_half(right.dtype)};
    const Shape none(batch.size(), 0);
    a_batches = StridedWalk(batch, left.strides, none);
    b_batches = StridedWalk(batch, right.rank() == 2 ? none : right.strides, none);
    merge_batch_into_rows();
    access = access_for(a, sizes.depth, matrix_loops(signature.attrs().dtype));
  }

  bool is_dots() const {
    return sizes.batch == 1 && sizes.rows <= kThinColumns && b.row_stride == 1 &&
           a.column_stride == 1 && a.row_stride != 0 && !a.is_half && !b.is_half &&
           !is_half(result);
  }

  // Matrices that share B, and whose rows follow on evenly, are one tall matrix.
  void merge_batch_into_rows() {
    const bool shared_b = b_batches.axes().size() == 1 && b_batches.inner().from_stride == 0;
    if (!shared_b || a_batches.axes().size() != 1) return;
    if (sizes.rows == 1) a.row_stride = a_batches.inner().from_stride;
    if (a_batches.inner().from_stride == a.row_stride * sizes.rows) {
      sizes.rows *= std::exchange(sizes.batch, 1);
    }
  }
};

class MatMulOperands final : public Operands {
 public:
  MatMulOperands(const MatMulLayout& layout, Buffers buffers, bool biased)
      : layout_(layout), buffers_(buffers), biased_(biased) {}

  std::optional<Matrix> left(int64_t batch) const override {
    return matrix(0, layout_.a, layout_.a_batches, batch);
  }

  std::optional<Matrix> right(int64_t batch) const override {
    return matrix(1, layout_.b, layout_.b_batches, batch);
  }

  std::optional<RowSpan> result(int64_t batch) const override {
    if (is_half(layout_.result)) return std::nullopt;
    return RowSpan{buffers_.out<float>(), layout_.sizes.columns}.from(batch * layout_.sizes.rows);
  }

  void* half_result() const override { return buffers_.out(); }

  const float* bias(int64_t /*batch*/) const override {
    return biased_ ? buffers_.in<float>(2) : nullptr;
  }

 private:
  Matrix matrix(int input, Matrix strides, const StridedWalk& batches, int64_t batch) const {
    const Matrix all{buffers_.in<float>(input), 1, 0, strides.is_half};
    strides.data = all.from(batch == 0 ? 0 : batches.from_offset(batch), 0).data;
    return strides;
  }

  const MatMulLayout& layout_;
  Buffers buffers_;
  bool biased_;
};

// A few rows times a transposed B are dot products, which read B once and need no packing.
Kernel prepare_dots(const MatMulLayout& layout, bool biased, ThreadPool& pool) {
  const Gemm::Sizes sizes = layout.sizes;
  return {[=, a = layout.a, b = layout.b, multiply = matrix_loops().multiply_thin,
           tasks = Tasks(pool, sizes.columns, sizes.columns * sizes.depth)](Buffers buffers,
                                                                            std::byte*) {
    tasks.run([&](Range columns, int64_t) {
      constexpr int64_t kAtOnce = 48;
      std::array<float, kAtOnce * kThinColumns> dots;  // NOLINT(*-member-init): set before use.
      for (int64_t first = columns.begin; first < columns.end; first += kAtOnce) {
        const int64_t count = std::min(kAtOnce, columns.end - first);
        multiply({.a = {buffers.in<float>(1) + first * b.column_stride, b.column_stride, 1},
                  .b = buffers.in<float>(0),
                  .c = {dots.data(), kThinColumns},
                  .rows = count,
                  .columns = sizes.rows,
                  .depth = sizes.depth,
                  .b_row_stride = a.row_stride});
        for (int64_t row = 0; row < sizes.rows; ++row) {
          float* c = buffers.out<float>() + row * sizes.columns + first;
          for (int64_t i = 0; i < count; ++i)
            c[i] = dots[i * kThinColumns + row] + (biased ? buffers.in<float>(2)[first + i] : 0);
        }
      }
    });
  }};
}

Kernel prepare(const Signature& signature, ThreadPool& pool) {
  MatMulLayout layout(signature);
  const bool biased = signature.inputs.size() > 2;
  if (layout.is_dots()) return prepare_dots(layout, biased, pool);
  const Gemm gemm(layout.sizes, layout.access, pool, matrix_loops(signature.attrs().dtype),
                  layout.result);
  return {[layout = std::move(layout), gemm, biased](Buffers buffers, std::byte* scratch) {
            gemm.run(MatMulOperands(layout, buffers, biased), scratch);
          },
          gemm.scratch_bytes()};
}

const bool kAdded = add_kernels({{
    .op = ONNXTRAIN_FOR_OP(kMatMul),
    .prepare = prepare,
    .strided_inputs = 2,
    .reads_16_bits = [](const Node& node,
                        int input) { return input < 2 && is_half(node.attrs.dtype); },
    .writes_16_bits = [](const Node&, int) { return true; },
}});

}  // namespace
}  // namespace onnxtrain::cpu
