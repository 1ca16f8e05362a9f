#pragma once

#include "cpu/winograd_tiles.h"
#include "runtime/backend.h"

namespace onnxtrain::cpu {

// Its inputs are the tiling's source and result.
Kernel prepare_winograd_weight_grad(const Tiling& tiling, ThreadPool& pool);

}  // namespace onnxtrain::cpu
