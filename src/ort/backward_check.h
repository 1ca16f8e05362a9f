#pragma once

#include "onnx/sites.h"

namespace onnxtrain {

// If ORT wrote the backward pass, the inputs that it gives no gradient and we would.
std::vector<Read> reads_that_ort_detaches(const Model& model);

// A Module derives the gradients again, and so would silently undo a backward pass that was edited
// by hand. Throws if the file's does not connect as its forward pass implies.
void check_backward_pass(Model& model, const std::string& loss, const Names& stop_gradient);

}  // namespace onnxtrain
