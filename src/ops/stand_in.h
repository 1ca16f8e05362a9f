#pragma once

#include "ir/op.h"

// What lets a gradient cross a quantization, whose integers can carry none.
namespace onnxtrain::ops {

// Its first input. The second holds the same numbers as floats, for readers that pass a gradient.
extern const Op& kStandIn;

Value with_stand_in(Value x, Value stand_in);

// Zeros, with the gradient of x.
Value gradient_only(Value x);

// round(x) + zero_point, clamped to [least, greatest]. The gradient passes straight through, but
// is zero where the clamp acts, as in PyTorch's fake quantization.
Value round_to_codes(Value x, Value zero_point, double least, double greatest);

}  // namespace onnxtrain::ops
