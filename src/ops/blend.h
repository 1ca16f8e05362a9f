#pragma once

#include "ir/op.h"

// A weighted gather, which is what every interpolation comes to, and its two transposes. Each is
// linear in both float inputs, so the three are one another's gradients. `places` and `weights`
// are [taps, ...], and the places are trusted to be in the table.
namespace onnxtrain::ops {

extern const Op& kBlend;            // table, places, weights -> y. ints: the axis
extern const Op& kBlendTableGrad;   // y, places, weights -> table. Also dims: the table's shape
extern const Op& kBlendWeightGrad;  // table, places, y -> weights

// The sum over t of weights[t] * gather(table, places[t], axis).
Value blend(Value table, Value places, Value weights, int64_t axis);

}  // namespace onnxtrain::ops
