#include "onnx/codes.h"

#include <onnx/onnx_pb.h>

#include <numeric>

#include "base/error.h"
#include "onnx/narrow_types.h"
#include "onnx/tensors.h"
#include "ops/checks.h"
#include "ops/detach.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/quantized.h"
#include "ops/reduce.h"
#include "ops/stand_in.h"

namespace onnxtrain {
namespace {

using namespace ops;

// Fewer codes are no weights worth keeping packed.
constexpr int64_t kLeastPacked = 1025;

// The numbers in `codes` as an array of `shape`. `packing` gives their type, and the stride of
// rows that are padded.
Value plain_numbers(Value codes, Packing packing, const Shape& shape, DType dtype) {
  packing.block_columns = packing.columns = shape.back();
  packing.row_stride = std::max(packing.row_stride, packing.columns);
  packing.block_rows = packing.rows = element_count(shape) / packing.columns;
  Graph& graph = codes.graph();
  return reshape(dequantize(scalar(graph, 1, dtype), codes, scalar(graph, 0, dtype), packing),
                 to_dims(shape));
}

// The node of `plain_numbers` that made x, or null.
const Node* packed_source(Value x) {
  if (x.is(kReshape)) x = x.operand(0);
  if (!x.is(kDequantize)) return nullptr;
  const bool is_plain =
      scalar_value(x.operand(kScales)) == 1 && scalar_value(x.operand(kZeroPoints)) == 0;
  return is_plain ? &x.node() : nullptr;
}

// A setting's own shape, after the axis has been checked.
Dims settings_shape(Value x, Grouping grouping) {
  if (grouping.block <= 0) return {x.dim(grouping.axis)};
  Dims blocks = x.shape();
  blocks[grouping.axis] = ceil_div(blocks[grouping.axis], grouping.block);
  return blocks;
}

// Sees x as a matrix, in which the elements that share a scale form rectangles.
class GroupedMatrix {
 public:
  GroupedMatrix(Value x, Grouping grouping)
      : x_(x),
        grouping_{checked_axis(grouping.axis, x.rank()), grouping.block},
        outer_(product(std::span(x.shape()).first(grouping_.axis)).pin()),
        length_(x.dim(grouping_.axis).pin()),
        inner_(product(std::span(x.shape()).subspan(grouping_.axis + 1)).pin()) {}

  // Nothing if the codes have padded rows of another length.
  std::optional<Packing> packing(Packing codes) const {
    if (const int64_t columns = inner_ == 1 ? length_ : inner_; columns != codes.columns) {
      if (codes.row_stride != codes.columns) return std::nullopt;
      codes.row_stride = codes.columns = columns;
      codes.rows = outer_ * length_ * inner_ / columns;
    }
    if (inner_ == 1) {
      codes.block_rows = is_blocked() ? 1 : outer_;
      codes.block_columns = is_blocked() ? grouping_.block : 1;
    } else {
      codes.block_rows = is_blocked() ? block_rows() : 1;
      codes.block_columns = is_blocked() ? 1 : inner_;
    }
    return codes;
  }

  // One for each of the packing's blocks.
  Value arrange(Value setting) const {
    if (setting.size().is(1)) return setting;
    if (!is_blocked()) {
      setting = reshape(setting, {length_});
      return inner_ == 1 ? setting : broadcast(setting, {outer_, length_});
    }
    require_shape(setting, settings_shape(x_, grouping_), "a scale and a zero point");
    if (inner_ == 1 || block_rows() == grouping_.block) return setting;
    const int64_t repeats = grouping_.block / block_rows();
    return gather(setting, iota(x_.graph(), length_ / block_rows()) / static_cast<double>(repeats),
                  grouping_.axis);
  }

 private:
  bool is_blocked() const { return grouping_.block > 0; }
  // A short last block must not reach into the next rows.
  int64_t block_rows() const {
    return outer_ == 1 ? grouping_.block : std::gcd(grouping_.block, length_);
  }

  Value x_;
  Grouping grouping_;
  int64_t outer_, length_, inner_;
};

Traced quantized_to_floats(Value shifted, int64_t element_type, bool saturates) {
  Traced codes = convert(shifted, element_type, {saturates});
  const Value greatest = convert(scalar_like(shifted, 1e38), element_type).tensor;
  const Value x = cast(shifted, codes.tensor.dtype());
  const Value held = stop_gradient(codes.tensor);
  // Adding zero would lose the sign of a negative one.
  codes.tensor = where(less(greatest, abs(x)), held, held - gradient_only(-x));
  return codes;
}

bool has_stand_in(const Traced& traced) { return traced.tensor && traced.tensor.is(kStandIn); }

// The first of the node's inputs that has a stand-in, or an absent value.
Value first_with_stand_in(const OnnxNode& node) {
  for (int i = 0; i < node.input_count(); ++i) {
    if (has_stand_in(node.traced(i))) return node.input(i);
  }
  return {};
}

// The same op on floats, in place of the inputs of the type of `codes`.
Results lower_on_floats(const LoweringRule& rule, const OnnxNode& node, Value codes) {
  Results inputs;
  for (int i = 0; i < node.input_count(); ++i) {
    const Traced& input = node.traced(i);
    const bool is_codes = input.tensor && input.tensor.dtype() == codes.dtype();
    inputs.push_back(is_codes ? as_floats(input.tensor, codes.operand(1).dtype()) : input);
  }
  return rule.lower(node.with_inputs(std::move(inputs)));
}

enum class OnFloats : uint8_t { kUseless, kSameValues, kOnlyGradient };

OnFloats effect_on_floats(std::string_view op, const OnnxNode& node, DType dtype) {
  static const std::set<std::string_view> kChoosing = {
      "Clip",      "Concat",         "DepthToSpace", "Expand",        "Flatten",
      "Gather",    "GatherElements", "GatherND",     "GlobalMaxPool", "Identity",
      "Max",       "MaxPool",        "Min",          "Pad",           "ReduceMax",
      "ReduceMin", "Relu",           "Reshape",      "Slice",         "SpaceToDepth",
      "Split",     "Squeeze",        "Tile",         "Transpose",     "Unsqueeze",
      "Where"};
  const bool is_arithmetic = op == "Add" || op == "Sub" || op == "Mul";
  // These are sums of products, which do not wrap around. Indices may be int32 too.
  if (dtype == DType::kInt32) {
    return is_arithmetic || op == "Reshape" || op == "Transpose" || op == "Identity"
               ? OnFloats::kSameValues
               : OnFloats::kUseless;
  }
  if (kChoosing.contains(op) || (op == "Resize" && node.string("mode", "nearest") == "nearest"))
    return OnFloats::kSameValues;
  return is_arithmetic || op == "Resize" ? OnFloats::kOnlyGradient : OnFloats::kUseless;
}

}  // namespace

Value spread(Value setting, Value x, Grouping grouping) {
  if (holds_equal(setting.size(), 1)) return reshape(setting, {});
  const int64_t axis = grouping.axis = checked_axis(grouping.axis, x.rank());
  if (grouping.block > 0) {
    require_shape(setting, settings_shape(x, grouping), "a scale and a zero point");
    return gather(setting, iota(x.graph(), x.dim(axis)) / static_cast<double>(grouping.block),
                  axis);
  }
  Dims shape(x.rank(), 1);
  shape[axis] = x.dim(axis);
  return reshape(setting, shape);
}

Value as_floats(Value codes, DType dtype) {
  if (codes.is(kStandIn)) return cast(codes.operand(1), dtype);
  const bool is_bytes = codes.dtype() == DType::kInt8 || codes.dtype() == DType::kUInt8;
  if (!is_bytes || !is_leaf(codes.node()) || !codes.size().is_constant() ||
      codes.size().hint() < kLeastPacked) {
    return cast(codes, dtype);
  }
  return plain_numbers(codes, {8, codes.dtype() == DType::kInt8}, hints(codes.shape()), dtype);
}

Value dequantized(Value codes, Value scale, Value zero_point, Grouping grouping) {
  require_float(scale);
  const Value x = as_floats(codes, scale.dtype());
  const Value zero = zero_point ? as_floats(zero_point, scale.dtype()) : scalar_like(scale, 0);
  const Node* source = packed_source(x);
  if (source != nullptr) {
    const bool is_uniform = holds_equal(scale.size(), 1) && holds_equal(zero.size(), 1);
    const GroupedMatrix matrix(x, is_uniform ? Grouping{-1} : grouping);
    if (const std::optional<Packing> packing = matrix.packing(Packing::from(source->attrs))) {
      const Value bytes = source->inputs[kCodes];
      return reshape(dequantize(matrix.arrange(scale), bytes, matrix.arrange(zero), *packing),
                     x.shape());
    }
  }
  return (x - spread(zero, x, grouping)) * spread(scale, x, grouping);
}

Traced quantized(Value scaled, Value zero_point, int64_t element_type, bool saturates) {
  const Value offset = zero_point ? as_floats(zero_point, scaled.dtype()) : scalar_like(scaled, 0);
  if (is_float(working_dtype_of(element_type)))
    return quantized_to_floats(scaled + offset, element_type, saturates);
  const auto [least, greatest] = integer_range(element_type);
  const Value floats = round_to_codes(scaled, offset, least, greatest);
  Traced codes = typed(floats, element_type);
  codes.tensor = with_stand_in(codes.tensor, floats);
  return codes;
}

DynamicCodes::DynamicCodes(Value x) {
  const Shape all = axis_range(0, x.rank());
  const Value least = minimum(reshape(reduce_min(x, all), {}), 0);
  const Value range = maximum(reshape(reduce_max(x, all), {}), 0) - least;
  const Value step = where(equal(range, 0), 1, range / 255);
  scale = with_stand_in(step, detach(step));
  zero_point = quantized(detach(-least / step), {}, onnx_number(DType::kUInt8)).tensor;
  codes = quantized(x / detach(step), zero_point, onnx_number(DType::kUInt8)).tensor;
}

Value by_row(Value setting) { return setting.rank() == 1 ? unsqueeze(setting, -1) : setting; }

Value centered_product(Value a, Value a_zero, Value b, Value b_zero, DType dtype) {
  const auto centered = [&](Value x, Value zero, int64_t axis, double unit) {
    return zero && zero.rank() > 1 ? (as_floats(x, dtype) - as_floats(zero, dtype)) * unit
                                   : dequantized(x, scalar(x.graph(), unit, dtype), zero, {axis});
  };
  return matmul(centered(a, a_zero, -2, 1), centered(b, b_zero, -1, 1 / kSumUnit)) * kSumUnit;
}

Value unpacked(Value bytes, int64_t bits, int64_t length) {
  if (bytes.dtype() != DType::kUInt8 || (bits != 2 && bits != 4 && bits != 8))
    fail("needs uint8 that holds 2, 4 or 8 bits each, but got {} and {}", name_of(bytes.dtype()),
         bits);
  Shape shape = pin(bytes.shape());
  const int64_t stride = bytes.dim(-1).hint() * 8 / bits;
  if (length < 1 || length > stride || element_count(shape) == 0)
    fail("rows of {} numbers of {} bits do not fit {}", length, bits, to_string(shape));
  shape.back() = length;
  return plain_numbers(bytes, {.bits = bits, .row_stride = stride}, shape, DType::kFloat32);
}

Traced narrow_initializer(Graph& graph, const Model& model, const ::onnx::TensorProto& proto) {
  const DType dtype = working_dtype_of(proto.data_type());
  if (is_float(dtype)) return constant_from(graph, proto);
  const int64_t bits = narrow_bits(proto.data_type());
  const Shape shape(proto.dims().begin(), proto.dims().end());
  const int64_t size = ceil_div(element_count(shape) * bits, 8);
  if (element_count(shape) < kLeastPacked || std::ssize(proto.raw_data()) != size)
    return constant_from(graph, proto);
  const Tensor bytes =
      Tensor::view(DType::kUInt8, {size}, proto.raw_data().data(), {}, model.proto);
  const Value floats =
      plain_numbers(constant(graph, bytes), {bits, dtype == DType::kInt8}, shape, DType::kFloat32);
  Traced codes = typed(floats, proto.data_type());
  codes.tensor = with_stand_in(codes.tensor, floats);
  return codes;
}

Results with_held_scales(Results inputs) {
  for (Traced& input : inputs) {
    if (has_stand_in(input) && is_float(input.tensor.dtype()))
      input.tensor = input.tensor.operand(1);
  }
  return inputs;
}

Results lower_with_stand_ins(const LoweringRule& rule, const OnnxNode& node) {
  Results outputs = rule.lower(node);
  const Value codes = first_with_stand_in(node);
  if (!codes) return outputs;
  if (rule.op.starts_with("Cast"))
    return is_float(outputs[0].tensor.dtype()) ? lower_on_floats(rule, node, codes) : outputs;
  const OnFloats effect = effect_on_floats(rule.op, node, codes.dtype());
  if (effect == OnFloats::kUseless) return outputs;
  const Results floats = lower_on_floats(rule, node, codes);
  for (size_t i = 0; i < outputs.size(); ++i) {
    Value& exact = outputs[i].tensor;
    if (!exact || exact.dtype() != codes.dtype()) continue;
    const Value y = floats[i].tensor;
    exact = with_stand_in(
        exact, effect == OnFloats::kSameValues ? y : cast(exact, y.dtype()) + gradient_only(y));
  }
  return outputs;
}

}  // namespace onnxtrain
