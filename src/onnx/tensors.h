#pragma once

#include "onnx/model.h"

namespace onnxtrain {

// For ONNX's number of an element type.
std::optional<DType> dtype_from_onnx(int64_t number);
int onnx_number(DType dtype);
// Like `dtype_from_onnx`, but an unsupported type is an error.
DType require_dtype(int64_t number);

// Decodes a tensor whose data is inside it.
Tensor read_tensor(const ::onnx::TensorProto& proto);
// With `raw_data` in place of the proto's own.
Tensor read_tensor(const ::onnx::TensorProto& proto, std::span<const std::byte> raw_data);

}  // namespace onnxtrain
