#include <numbers>

#include "ops/detach.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduce.h"
#include "ops/softmax.h"
#include "ops/validate.h"
#include "ort/export/loops.h"

namespace onnxtrain {
namespace {

using namespace ops;

Value normal_share_below(Value x) { return (erf(x * (1 / std::numbers::sqrt2)) + 1) * 0.5; }

Value normal_density(Value x) {
  return exp(x * x * -0.5) * (std::numbers::inv_sqrtpi / std::numbers::sqrt2);
}

// The quotient corrects for what the sum rounded away.
Value log_of_one_plus(Value x) {
  const Value sum = x + 1;
  return where(equal(sum, 1), x, log(sum) * where(equal(sum - 1, x), 1, x / (sum - 1)));
}

Value expand_formula(const Op& op, Value a, Value b) {
  if (&op == &kWherePositive) return where(less(0, a), b, 0);
  if (&op == &kCappedRelu) return minimum(relu(a), b);
  if (&op == &kExpm1) return tanh(a * 0.5) * (exp(a) + 1);
  if (&op == &kLog1p) return log_of_one_plus(a);
  if (&op == &kSilu) return a * sigmoid(a);
  if (&op == &kSiluSlope) return sigmoid(a) * (1 + a * sigmoid(-a));
  if (&op == &kGelu) return a * normal_share_below(a);
  if (&op == &kGeluSlope) return normal_share_below(a) + a * normal_density(a);
  if (&op == &kRelu && !is_float(a.dtype())) return maximum(a, 0);
  return {};
}

// The forward pass has checked them.
Value unchecked_indices(const Node& node) {
  const Shape& settings = node.attrs.ints;
  Value indices = cast(node.inputs[0], DType::kInt64);
  if (settings.size() > 1)
    indices = where(equal(indices, size_like(indices, settings[1])), 0, indices);
  if (settings[0] == 0) return indices;
  return where(less(indices, 0), indices + size_like(indices, node.attrs.dims[0]), indices);
}

// Runtimes compute with few types, and with booleans hardly at all.
Value in_wider_type(const Node& node) {
  const DType dtype = node.inputs.back().dtype();
  const bool computes = node.op->element_loop != nullptr || node.op == &kReduceSum ||
                        node.op == &kReduceMax || node.op == &kReduceMin || node.op == &kPad;
  if (!computes || node.op == &kCast || node.op == &kBitCast || is_float(dtype) ||
      size_of(dtype) >= sizeof(int32_t)) {
    return {};
  }
  Values inputs = node.inputs;
  for (size_t i = node.op == &kWhere ? 1 : 0; i < inputs.size(); ++i)
    inputs[i] = cast(inputs[i], DType::kInt32);
  return cast(node.graph->apply(*node.op, inputs, node.attrs)[0], node.types[0].dtype);
}

Value expand(const Node& node) {
  const Op* op = node.op;
  const Value x = node.inputs[0];
  const DType dtype = node.types[0].dtype;
  if (op == &kDetach || op == &kCopy || op == &kCheckProbabilities) return x;
  if (op == &kBitCast && is_float(x.dtype()) == is_float(dtype)) return cast(x, dtype);
  if (op == &kCheckIndices) return unchecked_indices(node);
  if (op == &kAddToSlice) return x + node.graph->apply(kPad, {node.inputs[1]}, node.attrs)[0];
  if (op == &kSoftmax && static_cast<MaskedRows>(node.attrs.ints[0]) != MaskedRows::kNaN)
    return op->decompose(node.inputs, node.attrs)[0];
  const Value formula = expand_formula(*op, x, node.inputs.back());
  return formula ? formula : in_wider_type(node);
}

}  // namespace

std::optional<Values> expand_for_export(const Node& node) {
  const Value value = node.inputs.empty() ? Value() : expand(node);
  return value ? std::optional(Values{value}) : expand_to_loop(node);
}

}  // namespace onnxtrain
