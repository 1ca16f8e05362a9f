#pragma once

#include "cpu/patches.h"
#include "runtime/backend.h"

// Convolutions with few result channels in each group. Gathering their patches would cost about
// as much as the product, so the micro-kernel reads the image in place, one segment for each tap.
namespace onnxtrain::cpu {

// Whether a product with this many columns should come here.
bool is_narrow(int64_t columns);

// The signature's inputs are the images, the weights and perhaps a bias. With `transposed`, the
// images have the weights' output channels.
Kernel prepare_narrow_conv(const Signature& signature, bool transposed, ThreadPool& pool);
Kernel prepare_narrow_weight_grad(const Signature& signature, ThreadPool& pool);

}  // namespace onnxtrain::cpu
