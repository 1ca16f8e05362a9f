#include "cpu/simd/quantized.h"

#include "cpu/gemm.h"
#include "cpu/kernels.h"

namespace onnxtrain::cpu {
namespace {

using namespace ops;

// The matrix that an op's first inputs hold, once it is given their buffers.
class Source {
 public:
  explicit Source(const Signature& signature)
      : packing_(Packing::from(signature.attrs())),
        scale_step_(signature.inputs[kScales].size() == 1 ? 0 : 1),
        zero_point_step_(signature.inputs[kZeroPoints].size() == 1 ? 0 : 1),
        loop_(dequantize_loop(packing_.bits)) {}

  const Packing& packing() const { return packing_; }

  void read(Buffers buffers, Range rows, Range columns, RowSpan out) const {
    loop_({packing_,
           buffers.in<uint8_t>(kCodes),
           {buffers.in<float>(kScales), scale_step_},
           {buffers.in<float>(kZeroPoints), zero_point_step_}},
          rows, columns, out);
  }

 private:
  Packing packing_;
  int64_t scale_step_, zero_point_step_;
  DequantizeLoop loop_;
};

Kernel prepare_dequantize(const Signature& signature, ThreadPool& pool) {
  const Source source(signature);
  const Tasks tasks(pool, source.packing().rows, signature.outputs[0].size());
  return {[=, width = source.packing().columns](Buffers buffers, std::byte*) {
    tasks.run([&](Range rows, int64_t) {
      source.read(buffers, rows, {0, width}, RowSpan{buffers.out<float>(), width}.from(rows.begin));
    });
  }};
}

Kernel prepare_rows(const Signature& signature, ThreadPool& pool) {
  const Source source(signature);
  const Tasks tasks(pool, signature.inputs.back().size(), signature.outputs[0].size());
  return {[=, width = source.packing().columns](Buffers buffers, std::byte*) {
    tasks.run([&](Range places, int64_t) {
      for (int64_t i = places.begin; i < places.end; ++i) {
        const int64_t row = buffers.in<int64_t>(kQuantizedInputs)[i];
        source.read(buffers, {row, row + 1}, {0, width}, {buffers.out<float>() + i * width, width});
      }
    });
  }};
}

struct QuantizedProduct {
  Source source;
  bool transposed, biased;
  DType left, result;
  Gemm::Sizes sizes;

  explicit QuantizedProduct(const Signature& signature)
      : source(signature),
        transposed(is_transposed(signature.attrs())),
        biased(signature.inputs.size() > kQuantizedInputs + 1),
        left(signature.inputs[kQuantizedInputs].dtype),
        result(signature.outputs[0].dtype),
        sizes{1, signature.outputs[0].size() / signature.outputs[0].shape.back(),
              signature.outputs[0].shape.back(), signature.inputs[kQuantizedInputs].shape.back()} {}
};

class QuantizedOperands final : public Operands {
 public:
  QuantizedOperands(const QuantizedProduct& product, const MatrixLoops& loops, Buffers buffers)
      : product_(product), loops_(loops), buffers_(buffers) {}

  std::optional<Matrix> left(int64_t /*batch*/) const override {
    return Matrix{buffers_.in<float>(kQuantizedInputs), product_.sizes.depth, 1,
                  is_half(product_.left)};
  }

  // In pieces that stay in the L1 cache, and are long in the direction in which the codes lie.
  void pack_right(int64_t /*batch*/, Range depth, Range columns, float* packed) const override {
    constexpr int64_t kPieceFloats = 6144;
    alignas(kAlignment) std::array<float, kPieceFloats> piece;  // NOLINT(*-member-init)
    const int64_t tile = loops_.tile_columns;
    const int64_t panel_floats = loops_.panel_floats(depth.size());
    const int64_t width = product_.transposed ? tile : 384;
    const int64_t height = kPieceFloats / width;
    for (int64_t column = columns.begin; column < columns.end; column += width) {
      const Range across{column, std::min(columns.end, column + width)};
      for (int64_t k = depth.begin; k < depth.end; k += height) {
        const Range down{k, std::min(depth.end, k + height)};
        Matrix b{piece.data(), width, 1};
        if (product_.transposed) {
          product_.source.read(buffers_, across, down, {piece.data(), height});
          b = {piece.data(), 1, height};
        } else {
          product_.source.read(buffers_, down, across, {piece.data(), width});
        }
        float* panel = packed + (column - columns.begin) / tile * panel_floats;
        loops_.pack(b, down.size(), across.size(), panel + loops_.panel_floats(k - depth.begin),
                    panel_floats);
      }
    }
  }

  std::optional<RowSpan> result(int64_t /*batch*/) const override {
    if (is_half(product_.result)) return std::nullopt;
    return RowSpan{buffers_.out<float>(), product_.sizes.columns};
  }

  void* half_result() const override { return buffers_.out(); }

  const float* bias(int64_t /*batch*/) const override {
    return product_.biased ? buffers_.in<float>(kQuantizedInputs + 1) : nullptr;
  }

 private:
  const QuantizedProduct& product_;
  const MatrixLoops& loops_;
  Buffers buffers_;
};

Kernel prepare_matmul(const Signature& signature, ThreadPool& pool) {
  const QuantizedProduct product(signature);
  const Gemm gemm(product.sizes, LeftAccess::kInPlace, pool, matrix_loops(signature.attrs().dtype),
                  product.result);
  return {[=](Buffers buffers, std::byte* scratch) {
            gemm.run(QuantizedOperands(product, gemm.loops(), buffers), scratch);
          },
          gemm.scratch_bytes()};
}

const bool kAdded =
    add_kernels({{ONNXTRAIN_FOR_OP(kDequantize), prepare_dequantize},
                 {.op = ONNXTRAIN_FOR_OP(kQuantizedMatMul),
                  .prepare = prepare_matmul,
                  .reads_16_bits =
                      [](const Node& node, int input) {
                        return input == kQuantizedInputs && is_half(node.attrs.dtype);
                      },
                  .writes_16_bits = [](const Node&, int) { return true; }},
                 {ONNXTRAIN_FOR_OP(kQuantizedRows), prepare_rows}});

}  // namespace
}  // namespace onnxtrain::cpu
