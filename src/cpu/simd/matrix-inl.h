// The one micro-kernel. It moves 32-bit words, and an `Arithmetic` says how two are multiplied:
// as floats, or as pairs of bfloat16. It is included once for each instruction set.
#if defined(ONNXTRAIN_SIMD_MATRIX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXTRAIN_SIMD_MATRIX_INL_H
#undef ONNXTRAIN_SIMD_MATRIX_INL_H
#else
#define ONNXTRAIN_SIMD_MATRIX_INL_H
#endif

#include <hwy/cache_control.h>

#include <algorithm>

#include "cpu/simd/math-inl.h"
#include "cpu/simd/simd.h"
#include "cpu/tasks.h"

HWY_BEFORE_NAMESPACE();
namespace onnxtrain::cpu::HWY_NAMESPACE {

inline constexpr int kTileVectors = HWY_REGISTERS >= 32 ? 4 : 2;
inline constexpr int64_t kTileColumns = kTileVectors * kLanes;

// Unrolling keeps the accumulators in registers.
#define UNROLLED _Pragma("GCC unroll 16")

template <bool kWhole>
HWY_INLINE Vector load(const float* from, int64_t count) {
  return kWhole ? hn::LoadU(kFloats, from) : hn::LoadN(kFloats, from, count);
}

template <class Arithmetic, int kRows, int kVectors>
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
          sums[row][v] = Arithmetic::multiply_add(factor, b_row[v], sums[row][v]);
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

// A tile, on a part of the depth. Only the last vector of a row of C may be partial.
template <class Arithmetic, int kRows, int kVectors, bool kWhole>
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
  const int64_t panel_depth = std::max(product.depth, product.packed_depth);
  const float* b = product.b + column * (product.b_row_stride == 0 ? panel_depth : 1);
  const Segments& segments = product.segments;
  for (int64_t i = 0; i < segments.count; ++i)
    add_products<Arithmetic>(product, a + segments.a_offsets[i], b + segments.b_offsets[i], depth,
                             sums);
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
template <class Arithmetic, int kRows, int kVectors, bool kWhole>
HWY_INLINE void multiply_tile(const Product& product, int64_t row, int64_t column) {
  constexpr int64_t kUsualTerms = Arithmetic::kUsualTerms;
  Range depth;
  do {
    const int64_t left = product.depth - depth.end;
    depth = {depth.end, depth.end + (left > kUsualTerms * 3 / 2 ? kUsualTerms : left)};
    multiply_part<Arithmetic, kRows, kVectors, kWhole>(product, row, column, depth);
  } while (depth.end < product.depth);
}

template <class Arithmetic, int kRows, int kVectors>
HWY_INLINE void multiply_last_tile(const Product& product, int64_t row, int64_t column) {
  if (product.columns - column > (kVectors - 1) * kLanes) {
    multiply_tile<Arithmetic, kRows, kVectors, false>(product, row, column);
  } else if constexpr (kVectors > 1) {
    multiply_last_tile<Arithmetic, kRows, kVectors - 1>(product, row, column);
  }
}

// Gives the row after the last tile.
template <class Arithmetic, int kRows>
int64_t multiply_tiles(const Product& product, int64_t row, int64_t tiles) {
  for (; tiles > 0; --tiles, row += kRows) {
    int64_t column = 0;
    for (; column + kTileColumns <= product.columns; column += kTileColumns)
      multiply_tile<Arithmetic, kRows, kTileVectors, true>(product, row, column);
    multiply_last_tile<Arithmetic, kRows, kTileVectors>(product, row, column);
  }
  return row;
}

// In tiles of even height, since a short one cannot hide the latency of its multiply-adds.
template <class Arithmetic>
void multiply_words(const Product& product) {
  static constexpr std::array<int64_t (*)(const Product&, int64_t, int64_t), kTileRows> kByHeight =
      {multiply_tiles<Arithmetic, 1>, multiply_tiles<Arithmetic, 2>, multiply_tiles<Arithmetic, 3>,
       multiply_tiles<Arithmetic, 4>, multiply_tiles<Arithmetic, 5>, multiply_tiles<Arithmetic, 6>};
  const int64_t tiles = ceil_div(product.rows, kTileRows);
  int64_t height = kTileRows;
  while (height * tiles > product.rows) --height;
  const int64_t taller = product.rows - height * tiles;
  const int64_t row = taller > 0 ? kByHeight[height](product, 0, taller) : 0;
  kByHeight[height - 1](product, row, tiles - taller);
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

}  // namespace onnxtrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
