#pragma once

#include "onnx/model.h"

namespace onnxtrain {

// PyTorch's exporters store tensors that happen to be equal only once, and drop biases that are
// zero, as a new model's are. This gives each parameter its own initializer again, which changes
// no output. Returns what happened to each new initializer.
std::map<std::string, std::string> repair_initializers(Model& model);

}  // namespace onnxtrain
