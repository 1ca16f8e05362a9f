#include "onnx/tensors.h"

#include <onnx/onnx_pb.h>

#include <algorithm>
#include <array>

#include "base/dtype.h"
#include "base/error.h"

namespace onnxtrain {
namespace {

using Proto = ::onnx::TensorProto;

// In the order of DType.
constexpr std::array<int, kDTypeCount> kOnnxNumbers = {
    Proto::FLOAT,  Proto::DOUBLE, Proto::FLOAT16, Proto::BFLOAT16, Proto::INT8,
    Proto::INT16,  Proto::INT32,  Proto::INT64,   Proto::UINT8,    Proto::UINT16,
    Proto::UINT32, Proto::UINT64, Proto::BOOL};

template <class T>
Tensor from_field(const Shape& shape, const google::protobuf::RepeatedField<T>& field) {
  return Tensor::copy_of(dtype_of<T>(), shape,
                         std::as_bytes(std::span(field.data(), field.size())));
}

}  // namespace

std::optional<DType> dtype_from_onnx(int64_t number) {
  const auto* found = std::ranges::find(kOnnxNumbers, number);
  if (found == kOnnxNumbers.end()) return std::nullopt;
  return static_cast<DType>(found - kOnnxNumbers.begin());
}

int onnx_number(DType dtype) { return kOnnxNumbers[static_cast<int>(dtype)]; }

DType require_dtype(int64_t number) {
  if (const std::optional<DType> dtype = dtype_from_onnx(number)) return *dtype;
  const std::string name = ::onnx::TensorProto_DataType_Name(static_cast<int>(number));
  fail("element type {} is not supported. Export the model with float32 or integer tensors",
       name.empty() ? std::to_string(number) : name);
}

Tensor read_tensor(const Proto& proto, std::span<const std::byte> raw_data) {
  const DType dtype = require_dtype(proto.data_type());
  const Shape shape(proto.dims().begin(), proto.dims().end());
  // Any byte but zero is true, and the kernels expect exactly one.
  return Tensor::copy_of(dtype == DType::kBool ? DType::kUInt8 : dtype, shape, raw_data).to(dtype);
}

Tensor read_tensor(const Proto& proto) {
  if (proto.has_raw_data()) return read_tensor(proto, std::as_bytes(std::span(proto.raw_data())));
  const DType dtype = require_dtype(proto.data_type());
  const Shape shape(proto.dims().begin(), proto.dims().end());
  if (dtype == DType::kFloat32) return from_field(shape, proto.float_data());
  if (dtype == DType::kFloat64) return from_field(shape, proto.double_data());
  if (dtype == DType::kInt64) return from_field(shape, proto.int64_data());
  if (dtype == DType::kUInt32 || dtype == DType::kUInt64)
    return from_field(shape, proto.uint64_data()).to(dtype);
  const Tensor words = from_field(shape, proto.int32_data());
  return is_half(dtype) ? Tensor::copy_of(dtype, shape, words.to(DType::kUInt16).bytes())
                        : words.to(dtype);
}

}  // namespace onnxtrain
