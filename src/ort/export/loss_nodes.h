#pragma once

#include "onnx/model.h"
#include "onnxtrain/artifacts.h"

namespace onnxtrain {

// Appends the mean loss of `prediction`, as a further output, and gives its name. `target` becomes
// an input unless the model has it, and empty means "labels" or "target".
std::string append_loss(Model& model, LossType type, const std::string& prediction,
                        std::string target);

}  // namespace onnxtrain
