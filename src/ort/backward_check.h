#pragma once

#include "onnx/model.h"

namespace onnxtrain {

// A Module derives the gradients again, and so would silently undo a backward pass that was edited
// by hand. Throws if the file's does not connect as its forward pass implies.
void check_backward_pass(Model& model, const std::string& loss, const Names& stop_gradient);

}  // namespace onnxtrain
