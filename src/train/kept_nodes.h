#pragma once

#include <span>

#include "onnx/model.h"
#include "onnxtrain/step_options.h"

namespace onnxtrain {

// Replaces the patterns of `keep_float32` and `keep_16_bit` with the origins of the nodes that stay
// in float32. Throws if a pattern matches no node of the models.
StepOptions with_kept_nodes(StepOptions options, std::span<const Model* const> models);

}  // namespace onnxtrain
