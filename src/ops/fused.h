#pragma once

#include "ir/op.h"

namespace onnxtrain::ops {

// A group of nodes that run in one sweep over one shape, with no array between them.
//
// body: element-wise ops and kUniform, all of that shape, and sums over its leading axes. Nothing
// in the body reads a sum. dims: the shape.
extern const Op& kFused;

}  // namespace onnxtrain::ops
