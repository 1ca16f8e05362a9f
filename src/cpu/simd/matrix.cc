#include <algorithm>
#include <utility>

#include "cpu/simd/simd.h"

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
#define UNROLLED _Pragma("GCC unroll 8")

// Only the last vector of a row of C may be partial.
template <bool kWhole>
HWY_INLINE Vector load(const float* from, int64_t count) {
  return kWhole ? hn::LoadU(kFloats, from) : hn::LoadN(kFloats, from, count);
}

template <bool kWhole>
HWY_INLINE void finish(Vector sum, const TileRow& tiles, int row, int64_t column) {
  const int64_t count = tiles.columns - column;
  float* c = tiles.c[row] + column;
  if (tiles.bias != nullptr) sum = hn::Add(sum, load<kWhole>(tiles.bias + column, count));
  if (tiles.accumulate) sum = hn::Add(sum, load<kWhole>(c, count));
  kWhole ? hn::StoreU(sum, kFloats, c) : hn::StoreN(sum, kFloats, c, count);
}

template <int kRows, int kVectors>
HWY_INLINE void add_products(const TileRow& tiles, const float* a, const float* b,
                             Vector (&sums)[kRows][kVectors]) {
  const int64_t row_stride = tiles.a_row_stride;
  const int64_t depth_stride = tiles.a_depth_stride;
  const int64_t b_stride = tiles.b_row_stride == 0 ? kTileColumns : tiles.b_row_stride;
  for (int64_t left = tiles.depth; left > 0; left -= Lookahead::kDepthPerAdvance) {
    if (tiles.ahead != nullptr) {
      for (Lookahead& ahead : *tiles.ahead) ahead.advance();
    }
    for (int64_t k = std::min(left, Lookahead::kDepthPerAdvance); k > 0; --k) {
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
    }
  }
}

// The one micro-kernel.
template <int kRows, int kVectors, bool kWhole>
HWY_INLINE void multiply_tile(const TileRow& tiles, int64_t column) {
  Vector sums[kRows][kVectors];
  UNROLLED for (int row = 0; row < kRows; ++row) {
    UNROLLED for (int v = 0; v < kVectors; ++v) sums[row][v] = hn::Zero(kFloats);
    for (int64_t at = 0; at < kVectors * kLanes; at += 16)
      hwy::Prefetch(tiles.c[row] + column + at);
  }
  const float* b = tiles.b + column * (tiles.b_row_stride == 0 ? tiles.depth : 1);
  for (int64_t i = 0; i < tiles.segments.count; ++i)
    add_products(tiles, tiles.a + tiles.segments.a_offsets[i], b + tiles.segments.b_offsets[i], sums);
  UNROLLED for (int row = 0; row < kRows; ++row) {
    UNROLLED for (int v = 0; v + 1 < kVectors; ++v) {
      finish<true>(sums[row][v], tiles, row, column + v * kLanes);
    }
    finish<kWhole>(sums[row][kVectors - 1], tiles, row, column + (kVectors - 1) * kLanes);
  }
}

template <int kRows, int kVectors>
HWY_INLINE void multiply_last_tile(const TileRow& tiles, int64_t column) {
  if (tiles.columns - column > (kVectors - 1) * kLanes) {
    multiply_tile<kRows, kVectors, false>(tiles, column);
  } else if constexpr (kVectors > 1) {
    multiply_last_tile<kRows, kVectors - 1>(tiles, column);
  }
}

template <int kRows>
void multiply_rows(const TileRow& given) {
  const TileRow tiles = given;  // A copy, which stores to C cannot alias.
  int64_t column = 0;
  for (; column + kTileColumns <= tiles.columns; column += kTileColumns) {
    multiply_tile<kRows, kTileVectors, true>(tiles, column);
  }
  multiply_last_tile<kRows, kTileVectors>(tiles, column);
}

void multiply(const TileRow& tiles) {
  static constexpr std::array<void (*)(const TileRow&), kTileRows> kByRows = {
      multiply_rows<1>, multiply_rows<2>, multiply_rows<3>,
      multiply_rows<4>, multiply_rows<5>, multiply_rows<6>};
  kByRows[tiles.rows - 1](tiles);
}

template <bool kWhole, int kRows, int kColumns>
HWY_INLINE void add_dots(const TileRow& tiles, const float* a, const float* b, int64_t count,
                         Vector (&sums)[kRows][kColumns]) {
  Vector a_rows[kRows];
  UNROLLED for (int row = 0; row < kRows; ++row) {
    a_rows[row] = load<kWhole>(a + row * tiles.a_row_stride, count);
  }
  UNROLLED for (int column = 0; column < kColumns; ++column) {
    const Vector factor = load<kWhole>(b + column * tiles.depth, count);
    UNROLLED for (int row = 0; row < kRows; ++row) {
      sums[row][column] = hn::MulAdd(a_rows[row], factor, sums[row][column]);
    }
  }
}

template <int kRows, int kColumns>
void thin_tile(const TileRow& tiles, int64_t first_row) {
  Vector sums[kRows][kColumns];
  UNROLLED for (int row = 0; row < kRows; ++row) {
    UNROLLED for (int column = 0; column < kColumns; ++column) sums[row][column] =
        hn::Zero(kFloats);
  }
  for (int64_t i = 0; i < tiles.segments.count; ++i) {
    const float* a = tiles.a + first_row * tiles.a_row_stride + tiles.segments.a_offsets[i];
    const float* b = tiles.b + tiles.segments.b_offsets[i];
    int64_t k = 0;
    for (; k + kLanes <= tiles.depth; k += kLanes)
      add_dots<true>(tiles, a + k, b + k, kLanes, sums);
    if (k < tiles.depth) add_dots<false>(tiles, a + k, b + k, tiles.depth - k, sums);
  }
  UNROLLED for (int row = 0; row < kRows; ++row) {
    UNROLLED for (int column = 0; column < kColumns; ++column) {
      const float bias = tiles.bias == nullptr ? 0 : tiles.bias[column];
      tiles.c[first_row + row][column] = hn::ReduceSum(kFloats, sums[row][column]) + bias;
    }
  }
}

// Three rows by four columns of sums, with their operands, fill 16 registers.
template <int kColumns>
void thin_rows(const TileRow& tiles) {
  int64_t row = 0;
  for (; row + 3 <= tiles.rows; row += 3) thin_tile<3, kColumns>(tiles, row);
  for (; row < tiles.rows; ++row) thin_tile<1, kColumns>(tiles, row);
}

void multiply_thin(const TileRow& tiles) {
  static constexpr std::array<void (*)(const TileRow&), kThinColumns> kByColumns = {
      thin_rows<1>, thin_rows<2>, thin_rows<3>, thin_rows<4>};
  kByColumns[tiles.columns - 1](tiles);
}

// Four floats from every fourth row, one row in each 128-bit block.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_quads(Tag tag, const float* from, int64_t stride) {
  constexpr int64_t kTagLanes = hn::MaxLanes(Tag());
  if constexpr (kTagLanes == 4) {
    return hn::LoadU(tag, from);
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, load_quads(half, from + kTagLanes / 2 * stride, stride),
                       load_quads(half, from, stride));
  }
}

// kLanes rows by four columns. Loading by blocks leaves only shuffles within a block.
HWY_INLINE void transpose_strip(const float* from, int64_t from_stride, float* to,
                                int64_t to_stride) {
  const hn::Repartition<double, Floats> pairs;
  Vector rows[4];
  UNROLLED for (int i = 0; i < 4; ++i) rows[i] =
      load_quads(kFloats, from + i * from_stride, from_stride);
  const auto low01 = hn::BitCast(pairs, hn::InterleaveLower(kFloats, rows[0], rows[1]));
  const auto low23 = hn::BitCast(pairs, hn::InterleaveLower(kFloats, rows[2], rows[3]));
  const auto high01 = hn::BitCast(pairs, hn::InterleaveUpper(kFloats, rows[0], rows[1]));
  const auto high23 = hn::BitCast(pairs, hn::InterleaveUpper(kFloats, rows[2], rows[3]));
  const Vector columns[4] = {hn::BitCast(kFloats, hn::InterleaveLower(pairs, low01, low23)),
                             hn::BitCast(kFloats, hn::InterleaveUpper(pairs, low01, low23)),
                             hn::BitCast(kFloats, hn::InterleaveLower(pairs, high01, high23)),
                             hn::BitCast(kFloats, hn::InterleaveUpper(pairs, high01, high23))};
  UNROLLED for (int i = 0; i < 4; ++i) hn::StoreU(columns[i], kFloats, to + i * to_stride);
}

void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
               int64_t columns) {
  const int64_t whole_rows = rows / kLanes * kLanes;
  const int64_t whole_columns = columns / 4 * 4;
  for (int64_t i = 0; i < whole_rows; i += kLanes) {
    for (int64_t j = 0; j < whole_columns; j += 4) {
      transpose_strip(from + i * from_stride + j, from_stride, to + j * to_stride + i, to_stride);
    }
  }
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j) {
      to[j * to_stride + i] = from[i * from_stride + j];
    }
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
    if (width < kTileColumns) std::fill_n(packed, depth * kTileColumns, 0.0F);
    if (b.row_stride == 1) {
      transpose(part.data, b.column_stride, packed, kTileColumns, width, depth);
      continue;
    }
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
  static constexpr MatrixLoops kLoops{kLanes, kTileColumns, multiply, multiply_thin, pack, copy_rows, transpose};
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
