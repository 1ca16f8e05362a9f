#include <algorithm>
#include <utility>

#include "cpu/simd/simd.h"
#include "cpu/tasks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/matrix.cc"
#include <hwy/foreach_target.h>  // Includes this file again for each instruction set.

#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace onnxtrain::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);
constexpr int kTileVectors = HWY_REGISTERS >= 32 ? 4 : 2;
constexpr int64_t kTileColumns = kTileVectors * kLanes;

// Unrolling keeps the accumulators in registers.
#define UNROLLED _Pragma("GCC unroll 16")

template <bool kWhole>
HWY_INLINE Vector load(const float* from, int64_t count) {
  return kWhole ? hn::LoadU(kFloats, from) : hn::LoadN(kFloats, from, count);
}

template <int kRows, int kVectors>
HWY_INLINE void add_products(const Product& product, const float* a, const float* b, Range depth,
                             Vector (&sums)[kRows][kVectors]) {
  constexpr int64_t kDepthBetweenFetches = 16;
  const int64_t row_stride = product.a.row_stride;
  const int64_t depth_stride = product.a.column_stride;
  const int64_t b_stride = product.b_row_stride == 0 ? kTileColumns : product.b_row_stride;
  Lookahead* const ahead = product.ahead;
  a += depth.begin * depth_stride;
  b += depth.begin * b_stride;
  for (int64_t left = depth.size(), steps = 0; left > 0; left -= steps) {
    steps = ahead == nullptr || left < 2 * kDepthBetweenFetches ? left : kDepthBetweenFetches;
    if (ahead != nullptr) ahead->advance(steps * kRows * kVectors);
    int64_t k = steps;
    do {
      Vector b_row[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) b_row[v] = hn::LoadU(kFloats, b + v * kLanes);
      UNROLLED for (int row = 0; row < kRows; ++row) {
        const Vector factor = hn::Set(kFloats, a[row * row_stride]);
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          sums[row][v] = hn::MulAdd(factor, b_row[v], sums[row][v]);
        }
      }
      a += depth_stride;
      b += b_stride;
    } while (--k > 0);
  }
}

HWY_INLINE float* row_of_c(const Product& product, int64_t row) {
  return product.c_rows == nullptr ? product.c[row] : product.c_rows[row];
}

// The one micro-kernel, on a part of the depth. Only the last vector of a row of C may be partial.
template <int kRows, int kVectors, bool kWhole>
HWY_INLINE void multiply_part(const Product& product, int64_t first_row, int64_t column,
                              Range depth) {
  const int64_t last_count = product.columns - column - (kVectors - 1) * kLanes;
  const auto load_vector = [last_count](const float* row, int v) HWY_ATTR {
    return v + 1 < kVectors ? load<true>(row + v * kLanes, 0)
                            : load<kWhole>(row + v * kLanes, last_count);
  };
  Vector sums[kRows][kVectors];
  float* c[kRows];
  UNROLLED for (int row = 0; row < kRows; ++row) {
    c[row] = row_of_c(product, first_row + row) + column;
    UNROLLED for (int v = 0; v < kVectors; ++v) sums[row][v] = hn::Zero(kFloats);
    UNROLLED for (int at = 0; at < kVectors * kLanes; at += 16) hwy::Prefetch(c[row] + at);
  }
  const float* a = product.a.from(first_row, 0).data;
  const float* b = product.b + column * (product.b_row_stride == 0 ? product.depth : 1);
  const Segments& segments = product.segments;
  for (int64_t i = 0; i < segments.count; ++i)
    add_products(product, a + segments.a_offsets[i], b + segments.b_offsets[i], depth, sums);
  if (product.bias != nullptr && depth.end == product.depth) {
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Vector bias = load_vector(product.bias + column, v);
      UNROLLED for (int row = 0; row < kRows; ++row) sums[row][v] += bias;
    }
  }
  if (product.accumulate || depth.begin > 0) {
    UNROLLED for (int row = 0; row < kRows; ++row) {
      UNROLLED for (int v = 0; v < kVectors; ++v) sums[row][v] += load_vector(c[row], v);
    }
  }
  UNROLLED for (int row = 0; row < kRows; ++row) {
    UNROLLED for (int v = 0; v < kVectors - int{!kWhole}; ++v)
        hn::StoreU(sums[row][v], kFloats, c[row] + v * kLanes);
    if (!kWhole)
      hn::StoreN(sums[row][kVectors - 1], kFloats, c[row] + (kVectors - 1) * kLanes, last_count);
  }
}

// The rounding error grows with the length of a sum, so a deep one is made of several.
template <int kRows, int kVectors, bool kWhole>
HWY_INLINE void multiply_tile(const Product& product, int64_t row, int64_t column) {
  constexpr int64_t kUsualTerms = 256;
  Range depth;
  do {
    const int64_t left = product.depth - depth.end;
    depth = {depth.end, depth.end + (left > kUsualTerms * 3 / 2 ? kUsualTerms : left)};
    multiply_part<kRows, kVectors, kWhole>(product, row, column, depth);
  } while (depth.end < product.depth);
}

template <int kRows, int kVectors>
HWY_INLINE void multiply_last_tile(const Product& product, int64_t row, int64_t column) {
  if (product.columns - column > (kVectors - 1) * kLanes) {
    multiply_tile<kRows, kVectors, false>(product, row, column);
  } else if constexpr (kVectors > 1) {
    multiply_last_tile<kRows, kVectors - 1>(product, row, column);
  }
}

// Gives the row after the last tile.
template <int kRows>
int64_t multiply_tiles(const Product& product, int64_t row, int64_t tiles) {
  for (; tiles > 0; --tiles, row += kRows) {
    int64_t column = 0;
    for (; column + kTileColumns <= product.columns; column += kTileColumns)
      multiply_tile<kRows, kTileVectors, true>(product, row, column);
    multiply_last_tile<kRows, kTileVectors>(product, row, column);
  }
  return row;
}

// In tiles of even height, since a short one cannot hide the latency of its multiply-adds.
void multiply(const Product& product) {
  static constexpr std::array<int64_t (*)(const Product&, int64_t, int64_t), kTileRows> kByHeight =
      {multiply_tiles<1>, multiply_tiles<2>, multiply_tiles<3>,
       multiply_tiles<4>, multiply_tiles<5>, multiply_tiles<6>};
  const int64_t tiles = ceil_div(product.rows, kTileRows);
  int64_t height = kTileRows;
  while (height * tiles > product.rows) --height;
  const int64_t taller = product.rows - height * tiles;
  const int64_t row = taller > 0 ? kByHeight[height](product, 0, taller) : 0;
  kByHeight[height - 1](product, row, tiles - taller);
}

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

// Turns the rows of a square into its columns, by perfect shuffles.
HWY_INLINE void transpose_square(Vector (&rows)[kLanes]) {
  _Pragma("GCC unroll 4") for (int64_t done = 1; done < kLanes; done *= 2) {
    Vector mixed[kLanes];
    UNROLLED for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = hn::InterleaveWholeLower(kFloats, rows[i], rows[i + kLanes / 2]);
      mixed[2 * i + 1] = hn::InterleaveWholeUpper(kFloats, rows[i], rows[i + kLanes / 2]);
    }
    UNROLLED for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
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

const MatrixLoops* matrix_table() {
  static constexpr MatrixLoops kLoops{kLanes, kTileColumns, multiply, multiply_thin,
                                      pack,   copy_rows,    transpose};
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
