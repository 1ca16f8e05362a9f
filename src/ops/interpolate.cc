#include "ops/interpolate.h"

#include "base/error.h"
#include "ops/blend.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"

namespace onnxtrain::ops {
namespace {

// A vector as the first axis of an array of `rank` axes.
Value on_first_axis(Value vector, int rank) {
  Dims shape(rank, 1);
  shape[0] = vector.dim(0);
  return reshape(vector, shape);
}

// For an array of [a, b, ...]: [a * b, ...].
Value merge_first_axes(Value x) {
  Dims shape(x.shape().begin() + 1, x.shape().end());
  shape[0] = shape[0] * x.dim(0);
  return reshape(x, shape);
}

}  // namespace

Taps nearest_taps(Value places) {
  return {unsqueeze(places, 0), full_like(unsqueeze(places, 0), 1)};
}

// The weights come from the fraction, not from distances, whose slope is undefined at a pixel.
Taps linear_taps(Value coordinates) {
  const Value tap = on_first_axis(count_like(coordinates, 2), coordinates.rank() + 1);
  return {places_around(coordinates, 1),
          (coordinates - floor(coordinates)) * (tap * 2 - 1) + (1 - tap)};
}

Taps cubic_taps(Value coordinates, double slope) {
  const Value places = places_around(coordinates, 2);
  return {places, cubic_weight(abs(places - coordinates), slope)};
}

Value cubic_weight(Value distance, double slope) {
  const Value d = minimum(distance, 2);
  return where(less(d, 1), (d * (slope + 2) - (slope + 3)) * d * d + 1,
               (d - 1) * (d - 2) * (d - 2) * slope);
}

Value places_around(Value coordinates, Dim radius) {
  const Value steps = count_like(coordinates, radius * 2) - size_like(coordinates, radius - 1);
  return floor(coordinates) + on_first_axis(steps, coordinates.rank() + 1);
}

Value is_inside(Value places, Dim length) {
  return logical_and(less_equal(0, places), less_equal(places, size_like(places, length - 1)));
}

Value clamped_indices(Value places, Dim length) {
  if (holds_less(length, 1)) fail("it cannot interpolate along an empty axis");
  // The second bound is in integers, because a float may round a long axis up.
  const Value bounded = minimum(where_positive(places, places), size_like(places, length));
  const Value indices = cast(bounded, DType::kInt64);
  return minimum(indices, size_like(indices, length - 1));
}

Taps with_zeros_outside(const Taps& taps, Dim length) {
  return {taps.places, taps.weights * cast(is_inside(taps.places, length), taps.weights.dtype())};
}

Value interpolate(Value images, const std::vector<Taps>& axes) {
  const int rank = axes[0].places.rank();
  Value pixels = unsqueeze(on_first_axis(iota(images.graph(), images.dim(0)), rank - 1), 0);
  Value weights = with_rank(scalar_like(images, 1), rank);
  for (int axis = 0; axis < std::ssize(axes); ++axis) {
    const Dim length = images.dim(axis + 1);
    pixels = merge_first_axes(unsqueeze(pixels * size_like(pixels, length), 1) +
                              clamped_indices(axes[axis].places, length));
    weights = merge_first_axes(unsqueeze(weights, 1) * cast(axes[axis].weights, images.dtype()));
  }
  return blend(flatten(images, -1), pixels, weights, 0);
}

Value count_like(Value like, Dim length) { return cast(iota(like.graph(), length), like.dtype()); }

}  // namespace onnxtrain::ops
