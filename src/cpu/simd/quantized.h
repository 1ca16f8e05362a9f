#pragma once

#include "cpu/simd/simd.h"
#include "cpu/tasks.h"
#include "ops/quantized.h"

namespace onnxtrain::cpu {

// Scales or zero points. A step of zero gives all blocks the same.
struct BlockSettings {
  const float* values;
  int64_t step;

  BlockSettings from(int64_t block) const { return {values + block * step, step}; }
};

struct QuantizedMatrix {
  ops::Packing packing;
  const uint8_t* codes;
  BlockSettings scales, zero_points;
};

// Writes a part of the matrix as floats.
using DequantizeLoop = void (*)(const QuantizedMatrix& matrix, Range rows, Range columns,
                                RowSpan out);

DequantizeLoop dequantize_loop(int64_t bits);

}  // namespace onnxtrain::cpu
