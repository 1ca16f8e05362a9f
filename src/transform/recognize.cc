#include <numbers>

#include "ir/rewrite.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/norm.h"
#include "ops/reduce.h"
#include "ops/softmax.h"
#include "transform/passes.h"
#include "transform/recognize_attention.h"

namespace onnxtrain {
namespace {

Pattern plus(Pattern a, Pattern b) {
  return Pattern::either_order(ops::kAdd, std::move(a), std::move(b));
}

Pattern times(Pattern a, Pattern b) {
  return Pattern::either_order(ops::kMul, std::move(a), std::move(b));
}

Pattern over(Pattern a, Pattern b) { return {ops::kDiv, {std::move(a), std::move(b)}}; }

bool is_row_vector(Value vector, Value rows) {
  return vector.rank() == 1 && identical(vector.dim(0), rows.dim(-1));
}

bool is_row_mean(Value sum, Value divisor) {
  const Value x = sum.operand(0);
  return sum.node().attrs.ints == Shape{x.rank() - 1} && x.dim(-1).is_constant() &&
         scalar_value(divisor) == x.dim(-1).hint();
}

// x * (1 + erf(x / sqrt(2))) / 2, with the factors in any order.
Value match_gelu(Value y) {
  if (!y.is(ops::kMul)) return {};
  Value x;
  for (const Pattern& scaled :
       {over(&x, std::numbers::sqrt2), times(&x, 1 / std::numbers::sqrt2)}) {
    const Pattern gate = plus({ops::kErf, {scaled}}, 1.0);
    if (times(times(gate, &x), 0.5).matches(y) || times(times(gate, 0.5), &x).matches(y) ||
        times(gate, times(&x, 0.5)).matches(y)) {
      return ops::gelu(x);
    }
  }
  return {};
}

// RMSNormalization as it is written before opset 23.
Value match_rms_norm(Value y) {
  if (!y.is(ops::kMul)) return {};
  Value x, scale, epsilon, width, square_sum;
  const Pattern mean_square = over({ops::kReduceSum, {times(&x, &x)}, &square_sum}, &width);
  const Pattern root{ops::kSqrt, {{ops::kAdd, {mean_square, &epsilon}}}};
  if (!times(times(over(1.0, root), &x), &scale).matches(y) &&
      !times(over(&x, root), &scale).matches(y))
    return {};
  const std::optional<double> epsilon_value = scalar_value(epsilon);
  if (!is_row_mean(square_sum, width) || !is_row_vector(scale, x) || !epsilon_value) return {};
  return ops::rms_norm(x, scale, *epsilon_value);
}

// LayerNormalization as it is written before opset 17, once most of it has become an RMS norm.
Value match_layer_norm(Value y) {
  if (!y.is(ops::kAdd)) return {};
  Value x, scale, bias, width, sum, norm;
  const Pattern centered{ops::kSub, {&x, over({ops::kReduceSum, {&x}, &sum}, &width)}};
  if (!plus({ops::kRmsNorm, {centered, &scale}, &norm}, &bias).matches(y) ||
      !is_row_mean(sum, width) || !is_row_vector(bias, x))
    return {};
  return ops::layer_norm(x, scale, bias, norm.node().attrs.floats[0]);
}

Value match_silu(Value y) {
  Value x;
  return y.is(ops::kMul) && times({ops::kSigmoid, {&x}}, &x).matches(y) ? ops::silu(x) : Value();
}

// Where(IsNaN(p), 0, p) after a softmax hides fully masked rows from the output, but not from
// the gradient.
Value match_guarded_softmax(Value y) {
  if (!y.is(ops::kWhere)) return {};
  Value x, p;
  const Pattern is_nan{ops::kEqual, {{ops::kEqual, {{ops::kSoftmax, {&x}, &p}, &p}}, 0.0}};
  return Pattern(ops::kWhere, {is_nan, 0.0, &p}).matches(y)
             ? ops::softmax(x, ops::MaskedRows::kZero)
             : Value();
}

// `shared` tells whether each input of the addition has other readers.
Value match_biased_matmul(Value y, const std::vector<bool>& shared) {
  if (!y.is(ops::kAdd) || shared.size() != 2) return {};
  for (const int side : {0, 1}) {
    const Value product = y.operand(side);
    const Value bias = y.operand(1 - side);
    if (product.is(ops::kMatMul) && product.node().inputs.size() == 2 && !shared[side] &&
        is_row_vector(bias, product)) {
      return y.graph().apply(ops::kMatMul, {product.operand(0), product.operand(1), bias})[0];
    }
  }
  return {};
}

}  // namespace

std::unique_ptr<Graph> recognize(const Graph& graph) {
  const std::vector<int> uses = use_counts(graph);
  return rewrite(graph, [&](const Node& old, const Values& inputs) -> std::optional<Values> {
    if (old.op->element_loop == nullptr && old.op != &ops::kMatMul) return std::nullopt;
    const Value y = inputs[0].graph().apply(*old.op, inputs, old.attrs)[0];
    std::vector<bool> shared;
    for (const Value input : old.inputs) shared.push_back(uses[input.id()] > 1);
    for (const Value found :
         {match_gelu(y), match_silu(y), match_layer_norm(y), match_rms_norm(y),
          match_guarded_softmax(y), match_biased_matmul(y, shared), match_attention(y)}) {
      if (found && identical(found.shape(), y.shape())) return Values{found};
    }
    return Values{y};
  });
}

}  // namespace onnxtrain
