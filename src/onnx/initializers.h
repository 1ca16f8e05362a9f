#pragma once

#include <set>

#include "onnx/model.h"

// Adds, removes and lists the initializers of a model's main graph.
namespace onnxtrain {

void add_initializer(Model& model, const std::string& name, const Tensor& tensor);

// Of the initializers and the nodes that make these names, removes those that nothing else reads.
void remove_unread(Model& model, const std::set<std::string>& names);

// The data that the model still holds. A type that Tensor lacks is given as its bytes.
TensorMap initializer_data(const Model& model);

}  // namespace onnxtrain
