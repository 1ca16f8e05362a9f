#pragma once

#include "cpu/stage.h"

// Convolutions with one tap and one group, as stages of a pipeline. Their weights stay in the
// cache.
namespace onnxtrain::cpu {

// The signature's inputs are the images, the weights and perhaps a bias. With `transposed`, the
// images have the weights' output channels.
StagePointer pointwise_stage(const Signature& signature, bool transposed);
StagePointer pointwise_weight_grad_stage(const Signature& signature);

}  // namespace onnxtrain::cpu
