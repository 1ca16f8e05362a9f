#pragma once

#include "ir/op.h"

// Ops that rearrange elements without computing. The first four are views and cost nothing.
namespace onnxtrain::ops {

extern const Op& kReshape;     // dims: the shape
extern const Op& kTranspose;   // ints: the order
extern const Op& kBroadcast;   // dims: the shape
extern const Op& kSlice;       // dims: starts, then the shape. ints: steps
extern const Op& kPad;         // The same attributes. It undoes a slice, and fills with zeros.
extern const Op& kAddToSlice;  // whole, part -> whole + pad(part). The same attributes.
extern const Op& kConcat;      // ints: the axis
extern const Op& kCopy;        // Makes a view dense.

Value reshape(Value x, Dims shape);
// Axis i of the result is axis order[i] of x.
Value transpose(Value x, Shape order);
Value broadcast(Value x, Dims shape);
// Element i along each axis is element start + i * step of x.
Value slice(Value x, const Dims& starts, const Dims& shape, Shape steps);
// Element i of x along each axis goes to start + i * step.
Value pad(Value x, const Dims& starts, const Dims& shape, Shape steps);
Value concat(const Values& parts, int64_t axis);

// `length` elements from `start` along one axis.
Value slice_axis(Value x, int64_t axis, Dim start, Dim length);
// Consecutive parts of these lengths, which must add up to the axis.
Values split(Value x, int64_t axis, const Dims& lengths);
// Joins values along a new axis, and takes one apart along an axis, whose size it pins.
Value stack(const Values& parts, int64_t axis);
Values unstack(Value x, int64_t axis);
Value move_axis(Value x, int64_t from, int64_t to);
Value swap_last_axes(Value x);
Value flip(Value x, int64_t axis);
// Adds leading axes of size one.
Value with_rank(Value x, int64_t rank);
// Adds an axis of size one, which becomes `axis` of the result.
Value unsqueeze(Value x, int64_t axis);
// Removes axes of size one.
Value squeeze(Value x, const Shape& axes);
// A matrix whose rows are indexed by the axes before `axis`.
Value flatten(Value x, int64_t axis);
Value full_like(Value like, double number);

// Where a slice's elements lie in the array that it is cut from, or a pad's in its output.
View slice_view(const Signature& signature, const Layout& whole);

// Where each input of a concat starts in its output.
Shape concat_offsets(const Signature& signature);

}  // namespace onnxtrain::ops
