#pragma once

#include "cpu/stage.h"

// Windows that keep the channels apart: depthwise convolution and sum pooling. A matrix product
// would have one column, so these go across the channels in vectors instead.
namespace onnxtrain::cpu {

// The signature's inputs are the images, then the weights and a bias if it has them. With
// `transposed`, the images are on the window's output side.
StagePointer depthwise_stage(const Signature& signature, bool transposed);
StagePointer depthwise_weight_grad_stage(const Signature& signature);

}  // namespace onnxtrain::cpu
