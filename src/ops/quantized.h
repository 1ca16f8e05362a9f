#pragma once

#include "ir/op.h"

// Matrices that are stored as small integers, with a scale and a zero point for each block.
namespace onnxtrain::ops {

// How a matrix's codes lie in bytes, the first in the lowest bits, and which share a scale.
struct Packing {
  int64_t bits = 8;
  bool is_signed = false;
  int64_t rows = 0, columns = 0;
  int64_t row_stride = 0;  // In codes.
  int64_t block_rows = 1, block_columns = 1;

  int64_t blocks_down() const { return ceil_div(rows, block_rows); }
  int64_t blocks_across() const { return ceil_div(columns, block_columns); }

  // It takes the first of `attrs.ints`.
  static Packing from(const Attrs& attrs);
  Attrs to_attrs() const;
};

// The inputs that each of the ops below starts with. The scales and the zero points are floats:
// one for each block, or one for all.
enum QuantizedInput : uint8_t { kScales, kCodes, kZeroPoints, kQuantizedInputs };

// The matrix of (code - zero point) * scale. Passes treat it as any float weight, until
// `keep_weights_packed` puts the next two in place of its readers.
extern const Op& kDequantize;

// Then a [..., depth], and optionally a bias. ints: last, whether the matrix is transposed
extern const Op& kQuantizedMatMul;

// Then int64 indices of the matrix's rows.
extern const Op& kQuantizedRows;

Value dequantize(Value scales, Value codes, Value zero_points, const Packing& packing);

inline bool is_transposed(const Attrs& quantized_matmul) {
  return quantized_matmul.ints.back() != 0;
}

}  // namespace onnxtrain::ops
