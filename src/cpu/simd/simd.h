#pragma once

#include <array>
#include <cstdint>

#include "cpu/simd/lookahead.h"
#include "ir/op.h"

// The innermost float32 loops. Each table is compiled once for each instruction set, and the
// best one that the processor can run is chosen when a kernel is prepared. Everything above
// these loops is ordinary C++.
namespace onnxtrain::cpu {

// Six rows leave a register for each vector of B and one to broadcast A: 6x2 accumulators with
// 16 registers, and 6x4 with 32.
constexpr int kTileRows = 6;

// The pieces of A and of B whose products are summed, as offsets. Only a B of one panel may have
// more than one.
struct Segments {
  static constexpr int64_t kNoOffset = 0;

  int64_t count = 1;
  const int64_t* a_offsets = &kNoOffset;
  const int64_t* b_offsets = &kNoOffset;
};

struct Matrix {
  const float* data;
  int64_t row_stride;
  int64_t column_stride;
  // The elements are really 16 bits wide. Only the loops of that precision take such a matrix.
  bool is_half = false;

  Matrix from(int64_t row, int64_t column) const {
    const int64_t bytes = (row * row_stride + column * column_stride) * (is_half ? 2 : 4);
    return {reinterpret_cast<const float*>(reinterpret_cast<const std::byte*>(data) + bytes),
            row_stride, column_stride, is_half};
  }
  Matrix transposed() const { return {data, column_stride, row_stride, is_half}; }
};

// Rows of floats that are `stride` apart.
struct RowSpan {
  float* data = nullptr;
  int64_t stride = 0;

  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix matrix() const { return {data, stride, 1}; }
  RowSpan from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, stride}; }
};

// C = A B + bias, or C += A B + bias. A few rows of A at a time go across all of B.
struct Product {
  Matrix a;
  const float* b;  // Packed: [columns / tile_columns][packed_rows(depth)][tile_columns]
  RowSpan c;
  int64_t rows, columns, depth;
  const float* bias = nullptr;
  bool accumulate = false;
  Segments segments{};  // Each has `depth`.
  // Unless it is zero, B is not packed but has rows this far apart, each of whole vectors.
  int64_t b_row_stride = 0;
  // If given, where each row of C starts, in place of `c`.
  float* const* c_rows = nullptr;
  Lookahead* ahead = nullptr;
  int64_t packed_depth = 0;  // If B was packed with more than `depth`.
};

// The most columns of `MatrixLoops::multiply_thin`.
constexpr int kThinColumns = 4;

struct MatrixLoops {
  int64_t lanes, tile_columns;
  void (*multiply)(const Product& product);
  // For so few columns that `multiply` would leave most lanes idle. The vectors run along the
  // depth, so A's depth stride must be one, and B is [columns][depth], with `b_row_stride` from
  // one column to the next. It does not accumulate.
  void (*multiply_thin)(const Product& product);
  // Packs B into panels of `tile_columns`, `panel_stride` apart. The last vector of each row is
  // padded with zeros.
  void (*pack)(Matrix b, int64_t depth, int64_t columns, float* packed, int64_t panel_stride);
  void (*scale_packed)(float* packed, float factor, int64_t floats);
  void (*copy_rows)(Region from, float* to, int64_t to_stride);
  // to[j][i] = from[i][j]
  void (*transpose)(const float* from, int64_t from_stride, float* to, int64_t to_stride,
                    int64_t rows, int64_t columns);

  // `multiply` and `pack` round their operands to 16 bits. B must be packed, and in one segment.
  bool rounds = false;
  int64_t depth_per_row = 1;  // Two where a packed float holds a pair of bfloat16.

  int64_t packed_rows(int64_t depth) const { return depth_per_row == 1 ? depth : (depth + 1) / 2; }
  int64_t panel_floats(int64_t depth) const { return packed_rows(depth) * tile_columns; }
  // As `Lookahead` counts it.
  int64_t time_for(int64_t rows, int64_t columns, int64_t depth) const {
    return rows * ceil_div(columns, lanes) * packed_rows(depth);
  }
};

// Between float32 and one of the 16-bit types.
struct HalfLoops {
  void (*widen)(const void* from, float* to, int64_t count);
  void (*narrow)(const float* from, void* to, int64_t count);
};

struct ElementLoops {
  // The vector loop for an element-wise op on float32, or null.
  ElementLoop (*find)(const Op& op);
  ElementLoop float_from_bool, int64_from_float;
  // uniform_at for positions first, first + step, ...
  void (*uniform)(uint64_t key, int64_t first, int64_t step, float* out, int64_t count);
  // kAdam, on `count` elements from `first` on.
  void (*adam)(Buffers buffers, int64_t first, int64_t count);
};

struct NormRow {
  const float* x;
  const float* scale;
  int64_t width;
};

// Some neighbouring columns of a matrix. Other matrices given with it have the same stride.
struct Columns {
  const float* x;
  const float* center;  // For each column.
  int64_t rows, width, stride;
};

struct RowLoops {
  float (*sum)(const float* x, int64_t width);
  float (*product)(const float* x, int64_t width);
  float (*sum_of_squares)(const float* x, int64_t width);
  // Both give NaN if the row holds one.
  float (*greatest)(const float* x, int64_t width);
  float (*least)(const float* x, int64_t width);
  void (*softmax)(const float* x, float* y, int64_t width, bool zero_if_masked);
  void (*softmax_grad)(const float* y, const float* g, float* dx, int64_t width);
  void (*log_softmax)(const float* x, float* y, int64_t rows, int64_t width);
  void (*layer_norm)(NormRow row, const float* bias, float epsilon, float* y, float* mean,
                     float* inverse_deviation);
  // Adds to `dscale` and `dbias`.
  void (*layer_norm_grad)(NormRow row, const float* g, float mean, float inverse_deviation,
                          float* dx, float* dscale, float* dbias);
  void (*rms_norm)(NormRow row, float epsilon, float* y, float* gain);
  // Adds to `dscale`.
  void (*rms_norm_grad)(NormRow row, const float* g, float gain, float* dx, float* dscale);
  // For each column, adds to the sums of g and of g * (x - center). A null `g` stands for x -
  // center.
  void (*column_sums)(const Columns& columns, const float* g, float* sums, float* products);
  // y = (x - center) * slope + offset, plus g * gain unless `g` is null.
  void (*column_affine)(const Columns& columns, const float* slope, const float* offset,
                        const float* g, const float* gain, float* y);
  // For each channel, the greatest among `count` pixels of an image, and which pixel that is.
  void (*max_of_pixels)(const float* image, const int32_t* pixels, int64_t count, int64_t channels,
                        float* y, int32_t* winners);
};

const MatrixLoops& matrix_loops();
// For operands rounded to `precision`. Without `may_pair`, B may be packed in pieces of odd depth.
const MatrixLoops& matrix_loops(DType precision, bool may_pair = true);
const HalfLoops& half_loops(DType dtype);
const ElementLoops& element_loops();
const RowLoops& row_loops();

}  // namespace onnxtrain::cpu
