#pragma once

#include "ir/op.h"

namespace onnxtrain::ops {

extern const Op& kAdvanceKey;  // key. ints: the stream. dims: the distance

// The key under which `stream` gives, from position zero, what it gives under `key` from position
// `distance`. With it a part of an array draws the numbers that it would as part of the whole.
Value advance_key(Value key, int64_t stream, Dim distance);

}  // namespace onnxtrain::ops
