#pragma once

#include <numbers>

#include "ops/elementwise.h"

namespace onnxtrain::ops {

// GELU's tanh approximation, as (1 + tanh(u)) / 2 is sigmoid(2u).
inline Value approximate_gelu(Value x) {
  return x *
         sigmoid((x + x * x * x * 0.044715) * (2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi));
}

}  // namespace onnxtrain::ops
