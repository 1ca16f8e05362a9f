#pragma once

#include "onnx/model.h"
#include "onnxtrain/artifacts.h"

namespace onnxtrain {

struct Gradients {
  std::vector<Port> ports;  // `<name>_grad` for each name asked for. None is an output yet.
  Names unreached;          // The names whose gradient is zero.
};

// Appends the backward pass to a model from `open_forward_model`, and changes its nodes only by
// naming Dropout's masks. `also_variable` has further initializers whose values may change.
Gradients append_backward(Model& model, const GradientGraphOptions& options,
                          const Names& also_variable = {});

}  // namespace onnxtrain
