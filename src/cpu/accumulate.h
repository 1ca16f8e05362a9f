#pragma once

#include "cpu/simd/simd.h"

namespace onnxtrain::cpu {

// totals[i] = op(totals[i], values[i]), for an element-wise op of two float32 inputs.
class Accumulate {
 public:
  explicit Accumulate(const Op& op) : loop_(element_loops().find(op)) {}

  void operator()(float* totals, const float* values, int64_t count) const {
    const std::array<const void*, 2> inputs{totals, values};
    loop_(inputs.data(), totals, count);
  }

 private:
  ElementLoop loop_;
};

}  // namespace onnxtrain::cpu
