#include "base/error.h"
#include "onnx/codes.h"
#include "onnx/narrow_types.h"
#include "onnx/tensors.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/stand_in.h"

// ONNX's quantized ops. They compute on floats that hold whole numbers, so gradients pass.
namespace onnxtrain {
namespace {

using namespace ops;

Grouping grouping_of(const OnnxNode& node) {
  return {node.integer("axis", 1), node.integer("block_size", 0)};
}

Results lower_quantize(const OnnxNode& node) {
  const Value x = cast(node.input(0), node.input(1).dtype());
  const Grouping grouping = grouping_of(node);
  const int64_t stated = node.integer("output_dtype", 0);
  const int64_t element_type = node.has_input(2) ? node.element_type(2)
                               : stated != 0     ? stated
                                                 : onnx_number(DType::kUInt8);
  const int64_t precision = node.integer("precision", 0);
  const Value scaled = convert(x / spread(node.input(1), x, grouping),
                               precision != 0 ? precision : node.element_type(1))
                           .tensor;
  const Value zero_point =
      node.has_input(2) ? spread(as_floats(node.input(2), scaled.dtype()), x, grouping) : Value();
  return {quantized(scaled, zero_point, element_type, node.flag("saturate", true))};
}

Results lower_dequantize(const OnnxNode& node) {
  const int64_t stated = node.integer("output_dtype", 0);
  return {
      typed(dequantized(node.input(0), node.input(1), node.optional_input(2), grouping_of(node)),
            stated != 0 ? stated : node.element_type(1))};
}

Results lower_dynamic_quantize(const OnnxNode& node) {
  const auto [codes, scale, zero_point] = DynamicCodes(node.input(0));
  return {codes, scale, zero_point};
}

// The sums are exact in float64. What reads them as floats takes the faster float32 ones.
template <class Sums>
Results integer_sums(const Sums& sums) {
  return {with_stand_in(cast(sums(DType::kFloat64), DType::kInt32), sums(DType::kFloat32))};
}

Results lower_matmul_integer(const OnnxNode& node) {
  return integer_sums([&](DType dtype) {
    return centered_product(node.input(0), node.optional_input(2), node.input(1),
                            node.optional_input(3), dtype);
  });
}

Results lower_qlinear_matmul(const OnnxNode& node) {
  const Value sums = centered_product(node.input(0), node.input(2), node.input(3), node.input(5));
  const Value scale = by_row(node.input(1)) * node.input(4) / by_row(node.input(6));
  return {quantized(sums * cast(scale, sums.dtype()), by_row(node.input(7)), node.element_type(7))};
}

// Where a node has its operands.
struct ConvInputs {
  int x, x_zero, weights, weights_zero, bias;
};

Value centered_convolution(const OnnxNode& node, ConvInputs at, DType dtype) {
  const auto centered = [&](int index, int zero, double unit) {
    return dequantized(node.input(index), scalar(node.graph(), unit, dtype),
                       node.optional_input(zero), {.axis = 0});
  };
  Results inputs{centered(at.x, at.x_zero, 1), centered(at.weights, at.weights_zero, 1 / kSumUnit)};
  if (node.has_input(at.bias))
    inputs.emplace_back(as_floats(node.input(at.bias), dtype) / kSumUnit);
  return lowering_rules().at("Conv").lower(node.with_inputs(inputs))[0].tensor * kSumUnit;
}

Results lower_conv_integer(const OnnxNode& node) {
  return integer_sums(
      [&](DType dtype) { return centered_convolution(node, {0, 2, 1, 3, 4}, dtype); });
}

Results lower_qlinear_conv(const OnnxNode& node) {
  const Value sums = centered_convolution(node, {0, 2, 3, 5, 8}, DType::kFloat32);
  const Value scale = cast(node.input(1) * node.input(4) / node.input(6), sums.dtype());
  return {quantized(sums * spread(scale, sums, {.axis = 1}), node.input(7), node.element_type(7))};
}

const bool kAdded = add_lowerings({
    {"ConvInteger", lower_conv_integer},
    {"DequantizeLinear", lower_dequantize},
    {"DynamicQuantizeLinear", lower_dynamic_quantize},
    {"MatMulInteger", lower_matmul_integer},
    {"QLinearConv", lower_qlinear_conv},
    {"QLinearMatMul", lower_qlinear_matmul},
    {"QuantizeLinear", lower_quantize},
    {"com.microsoft.DequantizeLinear", lower_dequantize},
    {"com.microsoft.QuantizeLinear", lower_quantize},
});

}  // namespace
}  // namespace onnxtrain
