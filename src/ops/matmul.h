#pragma once

#include "ir/op.h"

namespace onnxtrain::ops {

// Inputs: a [..., m, k]; b [k, n], or [..., k, n] with the leading axes of a; optionally bias [n].
extern const Op& kMatMul;

// NumPy's `matmul`.
Value matmul(Value a, Value b);

}  // namespace onnxtrain::ops
