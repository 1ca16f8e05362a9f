#include <cmath>

#include "base/error.h"
#include "onnx/node.h"
#include "ops/elementwise.h"
#include "ops/movement.h"

// Element-wise ONNX ops.
namespace onnxtrain {
namespace {

using namespace ops;

template <Value (*kFunction)(Value)>
Results unary(const OnnxNode& node) {
  return {kFunction(node.input(0))};
}

template <Value (*kFunction)(Operand, Operand)>
Results binary(const OnnxNode& node) {
  return {kFunction(node.input(0), node.input(1))};
}

template <Value (*kFunction)(Operand, Operand)>
Results flipped(const OnnxNode& node) {
  return {kFunction(node.input(1), node.input(0))};
}

template <Value (*kFunction)(Operand, Operand)>
Results variadic(const OnnxNode& node) {
  Value result = node.input(0);
  for (int i = 1; i < node.input_count(); ++i) result = kFunction(result, node.input(i));
  return {result};
}

Results lower_pow(const OnnxNode& node) {
  const Value base = node.input(0);
  const DType dtype = is_float(base.dtype()) ? base.dtype() : DType::kFloat64;
  return {cast(pow(cast(base, dtype), cast(node.input(1), dtype)), base.dtype())};
}

// At a bound itself the gradient passes, as in torch.clamp.
Results lower_clip(const OnnxNode& node) {
  Value x = node.input(0);
  const auto bound = [&](const char* attribute, int index) {
    return node.has(attribute) ? scalar_like(x, node.real(attribute)) : node.optional_input(index);
  };
  const Value low = bound("min", 1);
  const Value high = bound("max", 2);
  // Inputs are often exactly zero, and there ReLU6 has no gradient, unlike torch.clamp.
  if (low && high && scalar_value(low) == 0 && scalar_value(high) == 6 && is_float(x.dtype()))
    return {capped_relu(x, high)};
  if (low) x = where(less(x, low), low, x);
  if (high) x = where(less(high, x), high, x);
  return {x};
}

// With fmod the result has the sign of the dividend, and without it that of the divisor.
Results lower_mod(const OnnxNode& node) {
  const Value divisor = node.input(1);
  const Value rest = remainder(node.input(0), divisor);
  if (node.flag("fmod")) return {rest};
  const Value wrong_sign =
      logical_and(logical_not(equal(rest, 0)), logical_not(equal(less(rest, 0), less(divisor, 0))));
  return {where(wrong_sign, rest + divisor, rest)};
}

Results lower_is_inf(const OnnxNode& node) {
  const Value x = node.input(0);
  return {logical_or(equal(x, node.flag("detect_positive", true) ? INFINITY : NAN),
                     equal(x, node.flag("detect_negative", true) ? -INFINITY : NAN))};
}

Results lower_bit_shift(const OnnxNode& node) {
  return {(node.string("direction") == "LEFT" ? shift_left : shift_right)(node.input(0),
                                                                          node.input(1))};
}

Results lower_bitwise_not(const OnnxNode& node) {
  const Value x = node.input(0);
  return {bit_xor(x, cast(scalar(x.graph(), -1, DType::kInt64), x.dtype()))};
}

// Half-angle forms, which hold up to the ends of the domain.
Value arc_sine(Value x) { return 2 * atan(x / (1 + sqrt((1 - x) * (1 + x)))); }
Value arc_cosine(Value x) { return 2 * atan(sqrt((1 - x) / (1 + x))); }
Value area_cosine(Value x) { return 2 * asinh(sqrt((x - 1) * 0.5)); }
Value area_tangent(Value x) { return (log1p(x) - log1p(-x)) * 0.5; }
Value tangent(Value x) { return sin(x) / cos(x); }
Value hyperbolic_sine(Value x) { return (expm1(x) - expm1(-x)) * 0.5; }
Value hyperbolic_cosine(Value x) { return (exp(x) + exp(-x)) * 0.5; }
Value differs(Operand a, Operand b) { return logical_not(equal(a, b)); }

const bool kAdded = add_lowerings({
    {"Abs", unary<ops::abs>},
    {"Acos", unary<arc_cosine>},
    {"Acosh", unary<area_cosine>},
    {"Add", binary<ops::add>},
    {"And", binary<ops::minimum>},
    {"Asin", unary<arc_sine>},
    {"Asinh", unary<ops::asinh>},
    {"Atan", unary<ops::atan>},
    {"Atanh", unary<area_tangent>},
    {"BitShift", lower_bit_shift},
    {"BitwiseAnd", binary<bit_and>},
    {"BitwiseNot", lower_bitwise_not},
    {"BitwiseOr", binary<bit_or>},
    {"BitwiseXor", binary<bit_xor>},
    {"Ceil", [](const OnnxNode& node) -> Results { return {-floor(-node.input(0))}; }},
    {"Clip", lower_clip},
    {"Cos", unary<ops::cos>},
    {"Cosh", unary<hyperbolic_cosine>},
    {"Div", binary<ops::div>},
    {"Equal", binary<ops::equal>},
    {"Erf", unary<ops::erf>},
    {"Exp", unary<ops::exp>},
    {"Expm1", unary<ops::expm1>},
    {"Floor", unary<ops::floor>},
    {"Greater", flipped<ops::less>},
    {"GreaterOrEqual", flipped<ops::less_equal>},
    {"IsInf", lower_is_inf},
    {"IsNaN", unary<ops::is_nan>},
    {"Less", binary<ops::less>},
    {"LessOrEqual", binary<ops::less_equal>},
    {"Log", unary<ops::log>},
    {"Log1p", unary<ops::log1p>},
    {"Max", variadic<ops::maximum>},
    {"Mean",
     [](const OnnxNode& node) -> Results {
       return {variadic<ops::add>(node)[0].tensor / node.input_count()};
     }},
    {"Min", variadic<ops::minimum>},
    {"Mod", lower_mod},
    {"Mul", binary<ops::mul>},
    {"Neg", unary<ops::neg>},
    {"Not", unary<ops::logical_not>},
    {"Or", binary<ops::maximum>},
    {"Pow", lower_pow},
    {"Reciprocal", [](const OnnxNode& node) -> Results { return {1 / node.input(0)}; }},
    {"Round", unary<ops::round>},
    {"Sign", unary<ops::sign>},
    {"Sin", unary<ops::sin>},
    {"Sinh", unary<hyperbolic_sine>},
    {"Sqrt", unary<ops::sqrt>},
    {"Sub", binary<ops::sub>},
    {"Sum", variadic<ops::add>},
    {"Tan", unary<tangent>},
    {"Tanh", unary<ops::tanh>},
    {"Where",
     [](const OnnxNode& node) -> Results {
       return {where(node.input(0), node.input(1), node.input(2))};
     }},
    {"Xor", binary<differs>},
});

}  // namespace
}  // namespace onnxtrain
