#include <algorithm>
#include <utility>

#include "cpu/simd/simd.h"
#include "cpu/tasks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/matrix.cc"
#include <hwy/foreach_target.h>  // Includes this file again for each instruction set.

#include "cpu/simd/matrix-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxtrain::cpu::HWY_NAMESPACE {
namespace {

struct FloatArithmetic {
  static constexpr int64_t kUsualTerms = 256;
  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
    return hn::MulAdd(a, b, sum);
  }
};

template <bool kWhole, int kRows, int kColumns>
HWY_INLINE void add_dots(const Product& product, const float* a, const float* b, int64_t count,
                         Vector (&sums)[kRows][kColumns]) {
  const int64_t b_stride = product.b_row_stride == 0 ? product.depth : product.b_row_stride;
  Vector a_rows[kRows];
  UNROLLED for (int row = 0; row < kRows; ++row) {
    a_rows[row] = load<kWhole>(a + row * product.a.row_stride, count);
  }
  UNROLLED for (int column = 0; column < kColumns; ++column) {
    const Vector factor = load<kWhole>(b + column * b_stride, count);
    UNROLLED for (int row = 0; row < kRows; ++row) {
      sums[row][column] = hn::MulAdd(a_rows[row], factor, sums[row][column]);
    }
  }
}

template <int kRows, int kColumns>
void thin_tile(const Product& product, int64_t first_row) {
  Vector sums[kRows][kColumns];
  UNROLLED for (int row = 0; row < kRows; ++row) {
    UNROLLED for (int column = 0; column < kColumns; ++column) sums[row][column] =
        hn::Zero(kFloats);
  }
  for (int64_t i = 0; i < product.segments.count; ++i) {
    const float* a = product.a.from(first_row, 0).data + product.segments.a_offsets[i];
    const float* b = product.b + product.segments.b_offsets[i];
    int64_t k = 0;
    for (; k + kLanes <= product.depth; k += kLanes)
      add_dots<true>(product, a + k, b + k, kLanes, sums);
    if (k < product.depth) add_dots<false>(product, a + k, b + k, product.depth - k, sums);
  }
  UNROLLED for (int row = 0; row < kRows; ++row) {
    UNROLLED for (int column = 0; column < kColumns; ++column) {
      const float bias = product.bias == nullptr ? 0 : product.bias[column];
      product.c[first_row + row][column] = hn::ReduceSum(kFloats, sums[row][column]) + bias;
    }
  }
}

// Three rows by four columns of sums, with their operands, fill 16 registers.
template <int kColumns>
void thin_rows(const Product& product) {
  int64_t row = 0;
  for (; row + 3 <= product.rows; row += 3) thin_tile<3, kColumns>(product, row);
  for (; row < product.rows; ++row) thin_tile<1, kColumns>(product, row);
}

void multiply_thin(const Product& product) {
  static constexpr std::array<void (*)(const Product&), kThinColumns> kByColumns = {
      thin_rows<1>, thin_rows<2>, thin_rows<3>, thin_rows<4>};
  kByColumns[product.columns - 1](product);
}

// Up to a square of elements. With `pads`, each row of the result is filled up with zeros.
template <bool kWhole>
HWY_INLINE void transpose_block(const float* from, int64_t from_stride, float* to,
                                int64_t to_stride, int64_t rows, int64_t columns, bool pads) {
  Vector square[kLanes];
  UNROLLED for (int i = 0; i < kLanes; ++i, from += from_stride) {
    square[i] = kWhole || i < rows ? load<kWhole>(from, columns) : hn::Zero(kFloats);
  }
  transpose_square(square);
  UNROLLED for (int j = 0; j < kLanes; ++j, to += to_stride) {
    if (kWhole || (j < columns && pads)) {
      hn::StoreU(square[j], kFloats, to);
    } else if (j < columns) {
      hn::StoreN(square[j], kFloats, to, rows);
    }
  }
}

HWY_NOINLINE void transpose_blocks(const float* from, int64_t from_stride, float* to,
                                   int64_t to_stride, int64_t rows, int64_t columns, bool pads) {
  for (int64_t i = 0; i < rows; i += kLanes) {
    for (int64_t j = 0; j < columns; j += kLanes) {
      const float* source = from + i * from_stride + j;
      float* target = to + j * to_stride + i;
      if (i + kLanes <= rows && j + kLanes <= columns) {
        transpose_block<true>(source, from_stride, target, to_stride, kLanes, kLanes, pads);
      } else {
        transpose_block<false>(source, from_stride, target, to_stride, std::min(kLanes, rows - i),
                               std::min(kLanes, columns - j), pads);
      }
    }
  }
}

void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
               int64_t columns) {
  // Most of a square would be empty for a colour image.
  constexpr int64_t kNarrow = 4;
  if (rows >= kNarrow && columns >= kNarrow)
    return transpose_blocks(from, from_stride, to, to_stride, rows, columns, /*pads=*/false);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) to[j * to_stride + i] = from[i * from_stride + j];
  }
}

// Sweeps a few rows at a time across all the panels, so that the reads are sequential.
void pack_rows(Matrix b, int64_t depth, int64_t columns, float* packed, int64_t panel_stride) {
  constexpr int64_t kRowsAtOnce = 8;
  for (int64_t first = 0; first < depth; first += kRowsAtOnce) {
    const int64_t last = std::min(depth, first + kRowsAtOnce);
    float* panel = packed;
    for (int64_t column = 0; column < columns; column += kTileColumns, panel += panel_stride) {
      const int64_t left = columns - column;
      for (int64_t k = first; k < last; ++k) {
        const float* from = b.data + k * b.row_stride + column;
        UNROLLED for (int64_t at = 0; at < kTileColumns; at += kLanes) {
          const Vector part = left >= kTileColumns
                                  ? hn::LoadU(kFloats, from + at)
                                  : hn::LoadN(kFloats, from + at, std::max<int64_t>(left - at, 0));
          hn::Store(part, kFloats, panel + k * kTileColumns + at);
        }
      }
    }
  }
}

void pack(Matrix b, int64_t depth, int64_t columns, float* packed, int64_t panel_stride) {
  if (b.column_stride == 1) {
    pack_rows(b, depth, columns, packed, panel_stride);
    return;
  }
  for (int64_t column = 0; column < columns; column += kTileColumns, packed += panel_stride) {
    const int64_t width = std::min(kTileColumns, columns - column);
    const Matrix part = b.from(0, column);
    if (b.row_stride == 1) {
      transpose_blocks(part.data, b.column_stride, packed, kTileColumns, width, depth,
                       /*pads=*/true);
      continue;
    }
    if (width < kTileColumns) std::fill_n(packed, depth * kTileColumns, 0.0F);
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t j = 0; j < width; ++j) packed[k * kTileColumns + j] = *part.from(k, j).data;
    }
  }
}

void copy_rows(Region from, float* to, int64_t to_stride) {
  const int64_t whole = from.width / kLanes * kLanes;
  for (int64_t row = 0; row < from.rows; ++row, from.data += from.stride, to += to_stride) {
    for (int64_t at = 0; at < whole; at += kLanes)
      hn::StoreU(hn::LoadU(kFloats, from.data + at), kFloats, to + at);
    if (const int64_t rest = from.width - whole; rest > 0)
      hn::StoreN(hn::LoadN(kFloats, from.data + whole, rest), kFloats, to + whole, rest);
  }
}

void scale_packed(float* packed, float factor, int64_t count) {
  for_each_vector(
      count, [=](auto lanes) HWY_ATTR { lanes.store(lanes.load(packed) * splat(factor), packed); });
}

const MatrixLoops* matrix_table() {
  static constexpr MatrixLoops kLoops{kLanes,        kTileColumns, multiply_words<FloatArithmetic>,
                                      multiply_thin, pack,         scale_packed,
                                      copy_rows,     transpose};
  return &kLoops;
}

}  // namespace
}  // namespace onnxtrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxtrain::cpu {

HWY_EXPORT(matrix_table);
const MatrixLoops& matrix_loops() { return *HWY_DYNAMIC_DISPATCH(matrix_table)(); }

}  // namespace onnxtrain::cpu
#endif
