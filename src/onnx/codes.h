#pragma once

#include "onnx/node.h"

// The integers of a quantized model. Those that come from floats have a float stand-in, which
// carries the gradient, and those that are weights stay packed.
namespace onnxtrain {

// Which elements share a scale: those at one place along `axis`, or in one block along it.
struct Grouping {
  int64_t axis = 1;
  int64_t block = 0;
};

// A scale or a zero point, made to broadcast over x.
Value spread(Value setting, Value x, Grouping grouping);

// The numbers in `codes`, through which a gradient passes if they have a stand-in.
Value as_floats(Value codes, DType dtype = DType::kFloat32);

// (codes - zero_point) * scale. The zero point may be absent.
Value dequantized(Value codes, Value scale, Value zero_point, Grouping grouping = {});

// `scaled` is already divided by the scale, and the zero point, if any, broadcasts over it.
Traced quantized(Value scaled, Value zero_point, int64_t element_type, bool saturates = true);

// What DynamicQuantizeLinear gives. The scale's stand-in passes no gradient, so it is a constant to
// the nodes that read it, and has its derivative only as an output of the model.
struct DynamicCodes {
  explicit DynamicCodes(Value x);

  Value codes, scale, zero_point;
};

// Sums of products of codes are computed in this unit. Being a power of two it changes no bit, and
// it keeps the sums and their gradients within the range of float16.
constexpr double kSumUnit = 4096;

// (a - a_zero) times (b - b_zero). A vector has a zero point for each row of a, or column of b.
Value centered_product(Value a, Value a_zero, Value b, Value b_zero, DType dtype = DType::kFloat32);

// A scale or a zero point of a product's left operand, made to broadcast.
Value by_row(Value setting);

// Numbers of `bits` bits in uint8. Each row of the last axis has `length`, and may be padded.
Value unpacked(Value bytes, int64_t bits, int64_t length);

// An initializer of a type that no Tensor holds. Integers stay in the model's own bytes.
Traced narrow_initializer(Graph& graph, const Model& model, const ::onnx::TensorProto& proto);

// A node's inputs, with the stand-ins in place of dynamic scales.
Results with_held_scales(Results inputs);

// Lowers the node. If it works on codes that have stand-ins, so do its results.
Results lower_with_stand_ins(const LoweringRule& rule, const OnnxNode& node);

}  // namespace onnxtrain
