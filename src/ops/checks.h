#pragma once

#include "ir/graph.h"

// Checks that the ops' type rules share. Each throws Error with the shapes or types at fault.
namespace onnxtrain::ops {

// The one element type of all the values.
DType common_dtype(const Values& values);
void require_float(Value value);
void require_rank(Value value, int least, const char* role);
void require_shape(Value value, const Dims& shape, const char* role);

// An axis that may count from the end, as one that counts from the front.
int64_t checked_axis(int64_t axis, int64_t rank);

// The shape that two shapes broadcast to, by NumPy's rule.
Dims broadcast_shapes(const Dims& a, const Dims& b);

}  // namespace onnxtrain::ops
