#pragma once

#include "ops/window.h"

// Pooling over a Window, and the transposes that carry its gradients.
namespace onnxtrain::ops {

extern const Op& kMaxPool;    // x -> y, and the int32 pixel in its image that each came from
extern const Op& kMaxUnpool;  // y, pixels -> x
extern const Op& kSumPool;    // x -> y
extern const Op& kSumUnpool;  // y -> x

// Of equal elements the first wins, as in PyTorch.
Values max_pool(Value x, const Window& window);
Value sum_pool(Value x, const Window& window);

}  // namespace onnxtrain::ops
