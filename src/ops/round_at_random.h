#pragma once

#include "ir/op.h"

// Rounds to bfloat16 without bias: the nearer a neighbour is, the likelier it is chosen. Changes
// that rounding to the nearest would lose then still add up.
namespace onnxtrain::ops {

// A finite float32, and a draw in [0, 1) of the same shape -> bfloat16
extern const Op& kRoundAtRandom;

// Such a draw, times this, is added to the bits that rounding cuts off.
constexpr float kCutBitsRange = 0x1p16F;

// As `uniform` takes them.
struct Draws {
  Value key;
  int64_t stream = 0;
};

// `x` in the type of `state`, which is its own or bfloat16.
Value stored_like(Value state, Value x, const Draws& draws);

}  // namespace onnxtrain::ops
