#pragma once

#include <optional>

#include "base/thread_pool.h"
#include "ops/window.h"
#include "runtime/backend.h"

// 3x3 convolutions with a quarter of the multiplications, and 5x5 ones with 36% of them, in all
// three passes.
namespace onnxtrain::cpu {

bool suits_winograd(const ops::Window& window, int64_t input_channels, int64_t output_channels);

// For a convolution that suits it. Gives nothing if the images are too small or too few to gain.
std::optional<Kernel> prepare_winograd(const Signature& signature, ThreadPool& pool);

}  // namespace onnxtrain::cpu
