#pragma once

#include "onnx/lower.h"

// Element types that are too narrow to compute in: floats of 4 to 16 bits, and integers of 2 and
// 4. Their values are held exactly in float32, int8 or uint8. Types go by ONNX's numbers here.
namespace onnxtrain {

// The type that holds values of any supported element type.
DType working_dtype_of(int64_t element_type);

// The width of a type that no Tensor holds, or zero for any other.
int narrow_bits(int64_t element_type);

// Marks a value as being of an element type. It must already be one of that type's values.
Traced typed(Value value, int64_t element_type);

Traced constant_from(Graph& graph, const Tensor& tensor);
Traced constant_from(Graph& graph, const ::onnx::TensorProto& proto);

struct Rounding {
  bool saturates = true;        // Whether a float too great for 8 bits becomes the greatest.
  std::string to_power = "up";  // For float8e8m0: "up", "down" or "nearest".
};

// Converts as ONNX's Cast does.
Traced convert(Value x, int64_t element_type, const Rounding& rounding = {});

// The least and the greatest value of an integer element type.
std::pair<double, double> integer_range(int64_t element_type);

}  // namespace onnxtrain
