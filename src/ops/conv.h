#pragma once

#include "ops/window.h"

// Convolution and its two transposes. Each is linear in both inputs, so the three are one
// another's gradients. Weights are [taps..., input channels / groups, output channels].
namespace onnxtrain::ops {

extern const Op& kConv;            // x, weights, optionally bias -> y
extern const Op& kConvInputGrad;   // y, weights -> x
extern const Op& kConvWeightGrad;  // x, y -> weights

// An image with so few channels is padded outright, so that each line of a patch is contiguous.
constexpr int64_t kFewChannels = 8;

Value conv(Value x, Value weights, Value bias, const Window& window);
Value conv_input_grad(Value y, Value weights, const Window& window);
Value conv_weight_grad(Value x, Value y, const Window& window);

}  // namespace onnxtrain::ops
