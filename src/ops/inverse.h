#pragma once

#include "ir/op.h"

namespace onnxtrain::ops {

// Square matrices -> their determinants, their inverses, and working space.
extern const Op& kInvert;

// A singular matrix has a determinant of zero, but no finite gradient.
Value determinant(Value matrices);

}  // namespace onnxtrain::ops
