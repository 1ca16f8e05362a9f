#pragma once

#include "base/thread_pool.h"
#include "runtime/backend.h"

// The three convolutions as matrix products on their patches, with one product for each group.
namespace onnxtrain::cpu {

Kernel prepare_patch_conv(const Signature& signature, ThreadPool& pool);
Kernel prepare_patch_input_grad(const Signature& signature, ThreadPool& pool);
Kernel prepare_patch_weight_grad(const Signature& signature, ThreadPool& pool);

}  // namespace onnxtrain::cpu
