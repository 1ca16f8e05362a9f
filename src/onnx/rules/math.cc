#include <limits>
#include <numbers>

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
  if (const Value low = bound("min", 1)) x = where(less(x, low), low, x);
  if (const Value high = bound("max", 2)) x = where(less(high, x), high, x);
  return {x};
}

Results lower_gelu(const OnnxNode& node) {
  const Value x = node.input(0);
  if (node.string("approximate", "none") == "none") return {gelu(x)};
  return {x * sigmoid((x + x * x * x * 0.044715) *
                      (2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi))};
}

Value leaky(Value x, Operand slope) { return where(less(0, x), x, x * slope); }

const bool kAdded = add_lowerings({
    {"Abs", unary<ops::abs>},
    {"Add", binary<ops::add>},
    {"And", binary<ops::minimum>},
    {"Ceil", [](const OnnxNode& node) -> Results { return {-floor(-node.input(0))}; }},
    {"Clip", lower_clip},
    {"Cos", unary<ops::cos>},
    {"Div", binary<ops::div>},
    {"Equal", binary<ops::equal>},
    {"Erf", unary<ops::erf>},
    {"Exp", unary<ops::exp>},
    {"Floor", unary<ops::floor>},
    {"Gelu", lower_gelu},
    {"Greater", flipped<ops::less>},
    {"GreaterOrEqual", flipped<ops::less_equal>},
    {"IsNaN", unary<ops::is_nan>},
    {"LeakyRelu",
     [](const OnnxNode& node) -> Results {
       return {leaky(node.input(0), node.real("alpha", 0.01))};
     }},
    {"Less", binary<ops::less>},
    {"LessOrEqual", binary<ops::less_equal>},
    {"Log", unary<ops::log>},
    {"Max", variadic<ops::maximum>},
    {"Min", variadic<ops::minimum>},
    {"Mul", binary<ops::mul>},
    {"Neg", unary<ops::neg>},
    {"Not", unary<ops::logical_not>},
    {"Or", binary<ops::maximum>},
    {"PRelu",
     [](const OnnxNode& node) -> Results { return {leaky(node.input(0), node.input(1))}; }},
    {"Pow", lower_pow},
    {"Reciprocal", [](const OnnxNode& node) -> Results { return {1 / node.input(0)}; }},
    {"Relu", unary<ops::relu>},
    {"Round", unary<ops::round>},
    {"Sigmoid", unary<ops::sigmoid>},
    {"Sign", unary<ops::sign>},
    {"Sin", unary<ops::sin>},
    {"Softplus", unary<ops::softplus>},
    {"Sqrt", unary<ops::sqrt>},
    {"Sub", binary<ops::sub>},
    {"Sum", variadic<ops::add>},
    {"Tanh", unary<ops::tanh>},
    {"Where",
     [](const OnnxNode& node) -> Results {
       return {where(node.input(0), node.input(1), node.input(2))};
     }},
});

}  // namespace
}  // namespace onnxtrain
