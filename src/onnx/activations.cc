#include "onnx/activations.h"

#include <array>
#include <cctype>
#include <limits>

#include "base/error.h"

namespace onnxtrain {
namespace {

using namespace ops;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Value clip(Value x, double low, double high) {
  return where(less(x, low), low, where(less(high, x), high, x));
}

constexpr auto kActivations = std::to_array<Activation>({
    {"Affine", [](Value x, double a, double b) { return x * a + b; }, 1, 0},
    {"Clip", clip, -kInfinity, kInfinity},
    {"Elu", [](Value x, double a, double) { return exponential_unit(x, a, 1); }, 1},
    {"HardSigmoid", [](Value x, double a, double b) { return unit_clamp(x * a + b); }, 0.2, 0.5},
    {"HardSwish", [](Value x, double, double) { return hard_swish(x); }},
    {"LeakyRelu", [](Value x, double a, double) { return leaky(x, a); }, 0.01},
    {"Relu", [](Value x, double, double) { return relu(x); }},
    {"ScaledTanh", [](Value x, double a, double b) { return tanh(x * b) * a; }, 1, 1},
    {"Selu", [](Value x, double a, double b) { return exponential_unit(x, a, 1) * b; }, kSeluAlpha,
     kSeluGamma},
    {"Sigmoid", [](Value x, double, double) { return sigmoid(x); }},
    {"Softplus", [](Value x, double, double) { return softplus(x); }},
    {"Softsign", [](Value x, double, double) { return soft_sign(x); }},
    {"Tanh", [](Value x, double, double) { return tanh(x); }},
    {"ThresholdedRelu", [](Value x, double a, double) { return where(less(a, x), x, 0); }, 1},
});

}  // namespace

Activation find_activation(std::string_view name) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  std::vector<std::string> known;
  for (const Activation& activation : kActivations) {
    if (std::ranges::equal(activation.name, name, {}, lower, lower)) return activation;
    known.emplace_back(activation.name);
  }
  fail("the activation '{}' is not supported. Use one of {}", name, join(known));
}

// The exponential never sees a large input, whose overflow would reach the gradient.
Value exponential_unit(Value x, double alpha, double width) {
  const Value positive = less(0, x);
  return where(positive, x, expm1(where(positive, 0, x) / width) * alpha);
}

Value hard_swish(Value x) { return x * unit_clamp(x * (1.0 / 6) + 0.5); }
Value leaky(Value x, Operand slope) { return where(less(0, x), x, x * slope); }
Value soft_sign(Value x) { return x / (1 + abs(x)); }
Value unit_clamp(Value x) { return capped_relu(x, 1); }

}  // namespace onnxtrain
