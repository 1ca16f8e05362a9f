#pragma once

#include "cpu/stage.h"

// Convolutions with few channels on one side. Gathering their patches would cost about as much as
// the product, so the micro-kernel reads the image in place, one segment for each tap.
namespace onnxtrain::cpu {

// Whether a convolution with so many channels in each group should come here.
bool is_narrow(int64_t read_channels, int64_t result_channels);

// The signature's inputs are the images, the weights and perhaps a bias. With `transposed`, the
// images have the weights' output channels.
StagePointer narrow_conv_stage(const Signature& signature, bool transposed);
StagePointer narrow_weight_grad_stage(const Signature& signature);

}  // namespace onnxtrain::cpu
