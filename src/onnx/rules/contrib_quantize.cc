#include "base/error.h"
#include "onnx/codes.h"
#include "onnx/narrow_types.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/softmax.h"
#include "ops/validate.h"

// The quantized ops that ONNX Runtime's tools write. Having no schema here, they check their own
// inputs.
namespace onnxtrain {
namespace {

using namespace ops;

Value plus_bias(const OnnxNode& node, int index, Value y) {
  if (!node.has_input(index)) return y;
  require_shape(node.input(index), {y.dim(-1)}, "a bias");
  return y + node.input(index);
}

int64_t positive(const OnnxNode& node, const char* attribute,
                 std::optional<int64_t> fallback = {}) {
  const int64_t number = node.integer(attribute, fallback);
  if (number < 1) fail("{} is {}, but must be positive", attribute, number);
  return number;
}

// Where there are no zero points, unsigned codes are centred.
Value middle_code(Value like, int64_t bits) { return scalar_like(like, 1 << (bits - 1)); }

// `count` equal rows of a tensor that may be flat.
Value in_rows(Value x, int64_t count, const char* role) {
  if (x.size().pin() % count != 0)
    fail("{} {} cannot be {} rows", role, to_string(x.shape()), count);
  return reshape(x, {count, x.size().pin() / count});
}

Results lower_matmul_nbits(const OnnxNode& node) {
  if (node.has_input(4))
    fail("its input g_idx is not supported. Quantize the model without reordering its channels");
  // It is the least accuracy that a runtime may compute in.
  node.ignore("accuracy_level");
  const int64_t bits = node.integer("bits", 4);
  const int64_t columns = positive(node, "N");
  const int64_t depth = positive(node, "K");
  const int64_t block = positive(node, "block_size");
  const Value codes = unpacked(in_rows(node.input(1), columns, "its weights"), bits, depth);
  const Value scales = in_rows(node.input(2), columns, "its scales");
  Value zero_points = middle_code(scales, bits);
  if (node.has_input(3)) {
    zero_points = in_rows(node.input(3), columns, "its zero points");
    if (!is_float(zero_points.dtype()))
      zero_points = unpacked(zero_points, bits, ceil_div(depth, block));
  }
  const Value weights = dequantized(codes, scales, zero_points, {1, block});
  return {plus_bias(node, 5, matmul(node.input(0), swap_last_axes(weights)))};
}

Results lower_gather_block_quantized(const OnnxNode& node) {
  const int64_t bits = node.integer("bits", 4);
  const Value scales = node.input(2);
  Value codes = node.input(0);
  Value zero_points = node.optional_input(3);
  if (node.traced(0).narrow_type == 0) {
    codes = unpacked(codes, bits, codes.dim(-1).pin() * 8 / positive(node, "bits", 4));
    zero_points =
        zero_points ? unpacked(zero_points, bits, scales.dim(-1).pin()) : middle_code(scales, bits);
  }
  const Value table =
      dequantized(codes, scales, zero_points,
                  {node.integer("quantize_axis", 1), positive(node, "block_size", 128)});
  const int64_t axis = checked_axis(node.integer("gather_axis", 0), table.rank());
  return {typed(gather(table, check_indices(node.input(1), table.dim(axis)), axis),
                node.element_type(2))};
}

Results lower_dynamic_quantize_matmul(const OnnxNode& node) {
  const auto [a, scale, zero_point] = DynamicCodes(node.input(0));
  const Value sums = centered_product(a, zero_point, node.input(1), node.optional_input(3));
  return {plus_bias(node, 4, sums * (as_floats(scale) * node.input(2)))};
}

Results lower_matmul_integer_to_float(const OnnxNode& node) {
  const Value sums = centered_product(node.input(0), node.optional_input(4), node.input(1),
                                      node.optional_input(5));
  return {typed(plus_bias(node, 6, sums * (node.input(2) * node.input(3))), node.element_type(2))};
}

// The real numbers of the input at `index`, whose scale and zero point follow it.
Value real_input(const OnnxNode& node, int index) {
  return dequantized(node.input(index), node.input(index + 1), node.optional_input(index + 2));
}

// Quantizes with the scale at `index` and the zero point after it, to the type of input `like`.
Results requantized(const OnnxNode& node, Value y, int index, int like = 0) {
  const Value zero_point = node.optional_input(index + 1);
  return {quantized(y / reshape(node.input(index), {}),
                    zero_point ? reshape(zero_point, {}) : Value(),
                    node.element_type(zero_point ? index + 1 : like))};
}

Results lower_qgemm(const OnnxNode& node) {
  const auto operand = [&](int index, const char* flag, double unit) {
    require_rank(node.input(index), 2, "an operand");
    const bool transposed = node.flag(flag);
    const Value x = dequantized(node.input(index), scalar(node.graph(), unit, DType::kFloat32),
                                node.optional_input(index + 2), {transposed ? 0 : 1});
    return transposed ? swap_last_axes(x) : x;
  };
  Value sums = matmul(operand(0, "transA", 1), operand(3, "transB", 1 / kSumUnit)) * kSumUnit;
  if (node.has_input(6)) sums = sums + as_floats(node.input(6));
  const Value y = sums * (node.input(1) * node.input(4) * node.real("alpha", 1));
  return node.has_input(7) ? requantized(node, y, 7) : Results{y};
}

// A standard op of one input, between a dequantization and a quantization.
Results lower_unary(const OnnxNode& node, std::string_view op, const Names& attributes = {}) {
  for (const std::string& attribute : attributes) node.ignore(attribute);
  const bool is_channels_last = node.flag("channels_last");
  Value x = real_input(node, 0);
  if (is_channels_last) x = move_axis(x, -1, 1);
  const Value y = lowering_rules().at(op).lower(node.with_inputs({x}))[0].tensor;
  return requantized(node, is_channels_last ? move_axis(y, 1, -1) : y, 3);
}

Results lower_qlinear_softmax(const OnnxNode& node) {
  constexpr int kFirstOpsetOfOneAxis = 13;
  const Value x = real_input(node, 0);
  const int64_t axis = checked_axis(node.integer("axis", -1), x.rank());
  const Value y = node.integer("opset") < kFirstOpsetOfOneAxis
                      ? reshape(softmax(flatten(x, axis)), x.shape())
                      : move_axis(softmax(move_axis(x, axis, -1)), -1, axis);
  return requantized(node, y, 3);
}

Results lower_qlinear_concat(const OnnxNode& node) {
  Values parts{real_input(node, 2)};
  for (int i = 5; i < node.input_count(); i += 3) parts.push_back(real_input(node, i));
  return requantized(node, concat(parts, node.integer("axis")), 0, 2);
}

const bool kAdded = add_lowerings({
    {"com.microsoft.DynamicQuantizeMatMul", lower_dynamic_quantize_matmul},
    {"com.microsoft.GatherBlockQuantized", lower_gather_block_quantized},
    {"com.microsoft.MatMulIntegerToFloat", lower_matmul_integer_to_float},
    {"com.microsoft.MatMulNBits", lower_matmul_nbits},
    {"com.microsoft.QGemm", lower_qgemm},
    {"com.microsoft.QLinearAdd",
     [](const OnnxNode& node) {
       return requantized(node, real_input(node, 0) + real_input(node, 3), 6);
     }},
    {"com.microsoft.QLinearAveragePool",
     [](const OnnxNode& node) {
       return lower_unary(node, "AveragePool",
                          {"auto_pad", "ceil_mode", "count_include_pad", "dilations",
                           "kernel_shape", "pads", "strides"});
     }},
    {"com.microsoft.QLinearConcat", lower_qlinear_concat},
    {"com.microsoft.QLinearGlobalAveragePool",
     [](const OnnxNode& node) { return lower_unary(node, "GlobalAveragePool"); }},
    {"com.microsoft.QLinearLeakyRelu",
     [](const OnnxNode& node) { return lower_unary(node, "LeakyRelu", {"alpha"}); }},
    {"com.microsoft.QLinearMul",
     [](const OnnxNode& node) {
       return requantized(node, real_input(node, 0) * real_input(node, 3), 6);
     }},
    {"com.microsoft.QLinearSigmoid",
     [](const OnnxNode& node) { return lower_unary(node, "Sigmoid"); }},
    {"com.microsoft.QLinearSoftmax", lower_qlinear_softmax},
    {"com.microsoft.QLinearWhere",
     [](const OnnxNode& node) {
       return requantized(node, where(node.input(0), real_input(node, 1), real_input(node, 4)), 7,
                          1);
     }},
});

}  // namespace
}  // namespace onnxtrain
