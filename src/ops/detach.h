#pragma once

#include "ir/op.h"

namespace onnxtrain::ops {

extern const Op& kDetach;

// The same elements, through which no gradient flows.
Value detach(Value x);

}  // namespace onnxtrain::ops
