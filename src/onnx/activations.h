#pragma once

#include <optional>
#include <string_view>

#include "ops/approximate_gelu.h"
#include "ops/elementwise.h"

// Activations that are ops of their own, and that recurrent and fused layers name in an attribute.
namespace onnxtrain {

constexpr double kSeluAlpha = 1.6732632423543772;
constexpr double kSeluGamma = 1.0507009873554805;

Value exponential_unit(Value x, double alpha, double width);
Value hard_swish(Value x);
Value leaky(Value x, Operand slope);
Value soft_sign(Value x);
Value unit_clamp(Value x);

struct Activation {
  std::string_view name;
  Value (*apply)(Value x, double alpha, double beta);
  // Absent if it does not take one.
  std::optional<double> alpha{};
  std::optional<double> beta{};

  Value operator()(Value x) const { return apply(x, alpha.value_or(0), beta.value_or(0)); }
};

// With its default alpha and beta. The name may be in any case.
Activation find_activation(std::string_view name);

}  // namespace onnxtrain
