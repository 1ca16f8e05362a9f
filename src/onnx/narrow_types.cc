#include "onnx/narrow_types.h"

#include <onnx/onnx_pb.h>

#include <cmath>

#include "base/error.h"
#include "onnx/node.h"
#include "onnx/tensors.h"
#include "ops/elementwise.h"

namespace onnxtrain {
namespace {

using namespace ops;
using Proto = ::onnx::TensorProto;

struct Format {
  int element_type;
  int bits;
  DType working;
  // For floats.
  int mantissa_bits = 0;
  int bias = 0;
  double greatest = 0;
  double beyond = NAN;  // What a greater number becomes, unless it saturates.
  int nan_code = -1;    // Where NaN takes the place of negative zero.
};

constexpr std::array<Format, 10> kFormats = {{
    {Proto::FLOAT8E4M3FN, 8, DType::kFloat32, 3, 7, 448},
    {Proto::FLOAT8E4M3FNUZ, 8, DType::kFloat32, 3, 8, 240, NAN, 0x80},
    {Proto::FLOAT8E5M2, 8, DType::kFloat32, 2, 15, 57344, INFINITY},
    {Proto::FLOAT8E5M2FNUZ, 8, DType::kFloat32, 2, 16, 57344, NAN, 0x80},
    {Proto::FLOAT4E2M1, 4, DType::kFloat32, 1, 1, 6, 6},
    {Proto::FLOAT8E8M0, 8, DType::kFloat32, 0, 127, 0x1p127, NAN, 0xff},
    {Proto::INT4, 4, DType::kInt8},
    {Proto::UINT4, 4, DType::kUInt8},
    {Proto::INT2, 2, DType::kInt8},
    {Proto::UINT2, 2, DType::kUInt8},
}};

const Format* format_of(int64_t element_type) {
  const auto* found = std::ranges::find(kFormats, element_type, &Format::element_type);
  return found == kFormats.end() ? nullptr : found;
}

double decode(const Format& format, int code) {
  const int top = 1 << (format.bits - 1);
  if (format.working != DType::kFloat32)
    return format.working == DType::kInt8 ? (code ^ top) - top : code;
  if (code == format.nan_code) return NAN;
  if (format.mantissa_bits == 0) return std::ldexp(1, code - format.bias);
  const int exponent = (code & (top - 1)) >> format.mantissa_bits;
  const int fraction = code & ((1 << format.mantissa_bits) - 1);
  double size = std::ldexp(fraction + (exponent > 0 ? 1 << format.mantissa_bits : 0),
                           std::max(exponent, 1) - format.bias - format.mantissa_bits);
  if (size > format.greatest) size = fraction == 0 ? format.beyond : NAN;
  return (code & top) != 0 ? -size : size;
}

// Elements of under a byte are packed, the first in the lowest bits.
Tensor unpack(const Format& format, const Proto& proto) {
  const Shape shape(proto.dims().begin(), proto.dims().end());
  const int64_t count = element_count(shape);
  const std::string bytes = proto.has_raw_data()
                                ? proto.raw_data()
                                : std::string(proto.int32_data().begin(), proto.int32_data().end());
  if (std::ssize(bytes) != ceil_div(count * format.bits, 8))
    fail("tensor '{}' has the wrong number of bytes", proto.name());
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) {
    const int byte = static_cast<unsigned char>(bytes[i * format.bits / 8]);
    values[i] = static_cast<float>(
        decode(format, byte >> (i * format.bits % 8) & ((1 << format.bits) - 1)));
  }
  return Tensor(shape, values).to(format.working);
}

// The greatest power of two that is not above the size of x.
Value binade(Value x) {
  return bit_cast(bit_and(bit_cast(x, DType::kInt32), 0x7f800000), DType::kFloat32);
}

Value round_to_power(Value x, const Format& format, const Rounding& rounding) {
  const Value below = binade(x);
  const Value goes_up =
      rounding.to_power == "nearest" ? less_equal(below * 1.5, abs(x)) : less(below, abs(x));
  const Value power = rounding.to_power == "down" ? below : where(goes_up, below * 2, below);
  const Value top =
      where(less(format.greatest, power), rounding.saturates ? format.greatest : NAN, power);
  return where(is_nan(x), x, where(equal(power, 0), rounding.saturates ? 0x1p-127 : NAN, top));
}

Value round_float(Value x, const Format& format, const Rounding& rounding) {
  if (format.mantissa_bits == 0) return round_to_power(x, format, rounding);
  const Value bounded = minimum(abs(x), format.greatest * 2);
  const Value step = maximum(binade(bounded), std::ldexp(1, 1 - format.bias)) *
                     std::ldexp(1, -format.mantissa_bits);
  const Value size = round(bounded / step) * step;
  const Value y = where(less(format.greatest, size),
                        rounding.saturates ? format.greatest : format.beyond, size) *
                  sign(x);
  // Four bits leave no code for NaN.
  return format.bits == 4 ? where(is_nan(x), -0.0, y) : y;
}

}  // namespace

DType working_dtype_of(int64_t element_type) {
  const Format* format = format_of(element_type);
  return format != nullptr ? format->working : working_dtype(require_dtype(element_type));
}

int narrow_bits(int64_t element_type) {
  const Format* format = format_of(element_type);
  return format != nullptr ? format->bits : 0;
}

Traced typed(Value value, int64_t element_type) {
  Traced traced = cast(value, working_dtype_of(element_type));
  if (onnx_number(traced.tensor.dtype()) != element_type)
    traced.narrow_type = static_cast<int>(element_type);
  return traced;
}

Traced constant_from(Graph& graph, const Tensor& tensor) {
  return typed(constant(graph, tensor), onnx_number(tensor.dtype()));
}

Traced constant_from(Graph& graph, const Proto& proto) {
  const Format* format = format_of(proto.data_type());
  if (format == nullptr) return constant_from(graph, read_tensor(proto));
  return typed(constant(graph, unpack(*format, proto)), proto.data_type());
}

Traced convert(Value x, int64_t element_type, const Rounding& rounding) {
  const Format* format = format_of(element_type);
  if (format == nullptr) return typed(cast(x, require_dtype(element_type)), element_type);
  if (is_float(format->working))
    return typed(round_float(cast(x, DType::kFloat32), *format, rounding), element_type);
  const auto [least, greatest] = integer_range(element_type);
  // ONNX leaves a float that is out of range undefined, and its reference gives zero.
  if (is_float(x.dtype())) x = where(logical_and(less(least - 1, x), less(x, greatest + 1)), x, 0);
  return typed(bit_and(cast(x, DType::kInt64) - least, (1 << format->bits) - 1) + least,
               element_type);
}

std::pair<double, double> integer_range(int64_t element_type) {
  const Format* format = format_of(element_type);
  const DType working = working_dtype_of(element_type);
  const double count =
      std::ldexp(1, format != nullptr ? format->bits : static_cast<int>(size_of(working)) * 8);
  return is_unsigned(working) ? std::pair(0.0, count - 1) : std::pair(-count / 2, count / 2 - 1);
}

}  // namespace onnxtrain
