#pragma once

#include "cpu/patches.h"
#include "runtime/backend.h"

// Windows that keep the channels apart: depthwise convolution and sum pooling. A matrix product
// would have one column, so these go across the channels in vectors instead.
namespace onnxtrain::cpu {

// The signature's inputs are the images, then the weights and a bias if it has them. With
// `transposed`, the images are on the window's output side.
Kernel prepare_depthwise(const Signature& signature, bool transposed, ThreadPool& pool);
Kernel prepare_depthwise_weight_grad(const Signature& signature, ThreadPool& pool);

}  // namespace onnxtrain::cpu
