#pragma once

#include <cstdint>
#include <type_traits>

#include "base/error.h"
#include "onnxtrain/tensor.h"

namespace onnxtrain {

constexpr int kDTypeCount = static_cast<int>(DType::kBool) + 1;

constexpr bool is_float(DType dtype) { return dtype <= DType::kBFloat16; }
constexpr bool is_half(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}
constexpr bool is_integer(DType dtype) { return !is_float(dtype) && dtype != DType::kBool; }
constexpr bool is_unsigned(DType dtype) { return dtype >= DType::kUInt8; }

// Calls `visitor` with a zero of the C++ type for `dtype`. 16-bit floats are for storage only.
template <class Visitor>
auto visit_float(DType dtype, Visitor&& visitor) {
  if (dtype == DType::kFloat32) return visitor(float{});
  if (dtype == DType::kFloat64) return visitor(double{});
  fail("needs float32 or float64 values, but got {}", name_of(dtype));
}

template <class Visitor>
auto visit_number(DType dtype, Visitor&& visitor) {
  switch (dtype) {
    case DType::kInt8:
      return visitor(int8_t{});
    case DType::kInt16:
      return visitor(int16_t{});
    case DType::kInt32:
      return visitor(int32_t{});
    case DType::kInt64:
      return visitor(int64_t{});
    case DType::kBool:  // Stored as a byte that is 0 or 1.
    case DType::kUInt8:
      return visitor(uint8_t{});
    case DType::kUInt16:
      return visitor(uint16_t{});
    case DType::kUInt32:
      return visitor(uint32_t{});
    case DType::kUInt64:
      return visitor(uint64_t{});
    default:
      return visit_float(dtype, visitor);
  }
}

// A loop over `count` dense elements of each input and of the output.
using ElementLoop = void (*)(const void* const* inputs, void* output, int64_t count);

// Converts like a C++ cast, except that a float beyond an integer's range saturates.
ElementLoop cast_loop(DType from, DType to);

}  // namespace onnxtrain
