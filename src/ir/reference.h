#pragma once

#include <vector>

#include "ir/graph.h"

// Runs nodes by their ops' plain definitions. It folds constants, and is what kernels are tested
// against.
namespace onnxtrain {

std::vector<Tensor> evaluate(const Node& node, const std::vector<Tensor>& inputs,
                             const Binding& binding = {});

// The graph's outputs. Its updates are not made.
std::vector<Tensor> evaluate(const Graph& graph, const std::vector<Tensor>& inputs,
                             const Binding& binding = {});

}  // namespace onnxtrain
