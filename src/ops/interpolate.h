#pragma once

#include "ir/op.h"

// Reading an array between its elements. The taps are computed by ordinary ops, so sizes stay
// symbolic and the coordinates get their gradients.
namespace onnxtrain::ops {

// For each of some coordinates along one axis, the elements to read and their weights. Both are
// floats of [taps, the coordinates' axes...], and the places may lie outside the array.
struct Taps {
  Value places, weights;
};

Taps nearest_taps(Value places);
Taps linear_taps(Value coordinates);
// `slope` is the kernel's at distance one, such as -0.75.
Taps cubic_taps(Value coordinates, double slope);
// Keys' cubic convolution kernel.
Value cubic_weight(Value distance, double slope);

// The `2 * radius` whole numbers around each coordinate, on a new first axis.
Value places_around(Value coordinates, Dim radius);

// False for NaN.
Value is_inside(Value places, Dim length);
// The nearest index of an axis of `length` to each place, and 0 for NaN.
Value clamped_indices(Value places, Dim length);
// Gives the taps outside an axis of `length` no weight.
Taps with_zeros_outside(const Taps& taps, Dim length);

// Reads `images` [batch, spatial axes..., channels] at points [batch, ...], given the taps along
// each spatial axis. Taps outside an image read its edge. The result is [batch, ..., channels].
Value interpolate(Value images, const std::vector<Taps>& axes);

// 0, 1, ..., length - 1, in the type and graph of `like`.
Value count_like(Value like, Dim length);

}  // namespace onnxtrain::ops
