#include "base/error.h"
#include "onnx/narrow_types.h"
#include "onnx/node.h"
#include "onnx/tensors.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/reduce.h"

// ONNX ops that change the element type, quantization among them.
namespace onnxtrain {
namespace {

using namespace ops;

Results cast_to(const OnnxNode& node, int64_t element_type) {
  // Training keeps float32 through a cast to 16 bits. A graph run as written rounds there.
  const bool to_half = is_half(dtype_from_onnx(element_type).value_or(DType::kBool));
  if (to_half && node.tracing().mode != Tracing::Mode::kAsWritten)
    return {typed(node.input(0), element_type)};
  return {convert(node.input(0), element_type,
                  {node.flag("saturate", true), node.string("round_mode", "up")})};
}

Results lower_bit_cast(const OnnxNode& node) {
  const Value stored = cast(node.input(0), require_dtype(node.element_type(0)));
  return {typed(bit_cast(stored, require_dtype(node.integer("to"))), node.integer("to"))};
}

// A scale or zero point, for the whole tensor, an axis or blocks of one, made to broadcast over x.
Value spread(const OnnxNode& node, Value setting, Value x) {
  if (holds_equal(setting.size(), 1)) return reshape(setting, {});
  const int64_t axis = checked_axis(node.integer("axis", 1), x.rank());
  if (const int64_t block = node.integer("block_size", 0); block > 0) {
    Dims blocks = x.shape();
    blocks[axis] = ceil_div(blocks[axis], block);
    require_shape(setting, blocks, "a scale and a zero point");
    return gather(setting, iota(x.graph(), x.dim(axis)) / static_cast<double>(block), axis);
  }
  Dims shape(x.rank(), 1);
  shape[axis] = x.dim(axis);
  return reshape(setting, shape);
}

// `scaled` is already divided by the scale.
Traced quantize(Value scaled, Value zero_point, int64_t element_type, bool saturates = true) {
  const Value offset = zero_point ? cast(zero_point, scaled.dtype()) : scalar_like(scaled, 0);
  if (is_float(working_dtype_of(element_type)))
    return convert(scaled + offset, element_type, {saturates});
  const auto [least, greatest] = integer_range(element_type);
  return typed(minimum(maximum(round(scaled) + offset, least), greatest), element_type);
}

Results lower_quantize(const OnnxNode& node) {
  const Value x = cast(node.input(0), node.input(1).dtype());
  const int64_t stated = node.integer("output_dtype", 0);
  const int64_t element_type = node.has_input(2) ? node.element_type(2)
                               : stated != 0     ? stated
                                                 : onnx_number(DType::kUInt8);
  const int64_t precision = node.integer("precision", 0);
  const Value scaled =
      convert(x / spread(node, node.input(1), x), precision != 0 ? precision : node.element_type(1))
          .tensor;
  return {quantize(scaled, node.has_input(2) ? spread(node, node.input(2), x) : Value(),
                   element_type, node.flag("saturate", true))};
}

Results lower_dequantize(const OnnxNode& node) {
  const Value scale = node.input(1);
  Value x = cast(node.input(0), scale.dtype());
  if (node.has_input(2)) x = x - cast(spread(node, node.input(2), x), scale.dtype());
  const int64_t stated = node.integer("output_dtype", 0);
  return {typed(x * spread(node, scale, x), stated != 0 ? stated : node.element_type(1))};
}

Results lower_dynamic_quantize(const OnnxNode& node) {
  const Value x = node.input(0);
  const Shape all = axis_range(0, x.rank());
  const Value least = minimum(reshape(reduce_min(x, all), {}), 0);
  const Value range = maximum(reshape(reduce_max(x, all), {}), 0) - least;
  const Value scale = where(equal(range, 0), 1, range / 255);
  const Value zero_point = quantize(-least / scale, {}, onnx_number(DType::kUInt8)).tensor;
  return {quantize(x / scale, zero_point, onnx_number(DType::kUInt8)), scale, zero_point};
}

// A vector for the left operand has one number for each row.
Value by_row(Value setting) { return setting.rank() == 1 ? unsqueeze(setting, -1) : setting; }

// Exact, since the sums fit in float64.
Value centered_product(Value a, Value a_zero, Value b, Value b_zero) {
  const auto centered = [](Value x, Value zero) {
    return zero ? cast(x, DType::kFloat64) - cast(zero, DType::kFloat64) : cast(x, DType::kFloat64);
  };
  return matmul(centered(a, a_zero ? by_row(a_zero) : a_zero), centered(b, b_zero));
}

Results lower_matmul_integer(const OnnxNode& node) {
  return {cast(centered_product(node.input(0), node.optional_input(2), node.input(1),
                                node.optional_input(3)),
               DType::kInt32)};
}

Results lower_qlinear_matmul(const OnnxNode& node) {
  const Value product =
      centered_product(node.input(0), node.input(2), node.input(3), node.input(5));
  const Value scale = by_row(node.input(1)) * node.input(4) / by_row(node.input(6));
  return {quantize(product * cast(scale, DType::kFloat64), by_row(node.input(7)),
                   node.element_type(7))};
}

// One number for each place along `axis`, or one for all.
Value along(Value setting, int64_t axis, int64_t rank) {
  Dims shape(rank, 1);
  shape[checked_axis(axis, rank)] = setting.size();
  return reshape(cast(setting, DType::kFloat64), shape);
}

Value centered_convolution(const OnnxNode& node, int x, int x_zero, int weights, int weights_zero) {
  const auto centered = [&](int index, int zero) {
    const Value wide = cast(node.input(index), DType::kFloat64);
    return node.has_input(zero) ? wide - along(node.input(zero), 0, wide.rank()) : wide;
  };
  return lowering_rules()
      .at("Conv")
      .lower(node.with_inputs({centered(x, x_zero), centered(weights, weights_zero)}))[0]
      .tensor;
}

Results lower_qlinear_conv(const OnnxNode& node) {
  Value y = centered_convolution(node, 0, 2, 3, 5);
  if (node.has_input(8)) y = y + along(node.input(8), 1, y.rank());
  const Value scale = along(node.input(1) * node.input(4) / node.input(6), 1, y.rank());
  return {quantize(y * scale, node.input(7), node.element_type(7))};
}

const bool kAdded = add_lowerings({
    {"BitCast", lower_bit_cast},
    {"Cast", [](const OnnxNode& node) { return cast_to(node, node.integer("to")); }},
    {"CastLike", [](const OnnxNode& node) { return cast_to(node, node.element_type(1)); }},
    {"ConvInteger",
     [](const OnnxNode& node) -> Results {
       return {cast(centered_convolution(node, 0, 2, 1, 3), DType::kInt32)};
     }},
    {"DequantizeLinear", lower_dequantize},
    {"DynamicQuantizeLinear", lower_dynamic_quantize},
    {"MatMulInteger", lower_matmul_integer},
    {"QLinearConv", lower_qlinear_conv},
    {"QLinearMatMul", lower_qlinear_matmul},
    {"QuantizeLinear", lower_quantize},
});

}  // namespace
}  // namespace onnxtrain
