#pragma once

#include "onnx/model.h"

namespace onnxtrain {

// PyTorch's exporters store tensors that happen to be equal, such as the zero biases of a new
// model, only once. This gives each its own initializer again, so that they can train apart.
// Returns, for each new initializer, the one that it was merged into.
std::map<std::string, std::string> unmerge_initializers(Model& model);

}  // namespace onnxtrain
