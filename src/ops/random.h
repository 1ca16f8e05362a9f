#pragma once

#include "ir/op.h"

// Random ops. `key` is an int64 scalar that changes with each forward pass, and `stream` tells
// the nodes of a model apart.
namespace onnxtrain::ops {

// An element's position is its index times the strides, so it keeps its number when transposed.
extern const Op& kUniform;  // key. dims: the shape, then the strides. ints: the stream
extern const Op& kDropout;  // x, key. The same attributes, and floats: the rate

// float32 in [0, 1).
Value uniform(Value key, int64_t stream, const Dims& shape);

// The mask is never stored: the backward pass draws it again.
// For the first elements, along each axis, of an array of the shape `whole`: what its dropout gives
// them.
Value dropout_of_part(Value x, double rate, Value key, int64_t stream, const Dims& whole);
Value dropout(Value x, double rate, Value key, int64_t stream);

// For a kUniform node: where its elements lie in the stream of random numbers.
StridedWalk random_positions(const Signature& signature);

}  // namespace onnxtrain::ops
