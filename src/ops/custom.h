#pragma once

#include <functional>

#include "ir/op.h"

// Ops whose kernel or gradient is a function that the node carries. No two of them are shared.
namespace onnxtrain::ops {

// tensor: the kernel. label: its key. ints: each output's type and rank. dims: their shapes
extern const Op& kCustom;
// results, operands -> the results. tensor: the rule. ints: the number of results
extern const Op& kGivenGradient;

using CustomKernel =
    std::function<void(std::span<const Tensor> inputs, std::span<const Tensor> outputs)>;

// An op's inputs and outputs, and their gradients. A gradient is absent where it is zero.
struct GradientRequest {
  Values inputs, outputs, output_gradients;
  std::vector<bool> wanted;  // For each input.
};

// Gives the gradient for each input.
using GradientRule = std::function<Values(const GradientRequest& request)>;

// It has no gradient, unless `with_gradient` gives it one.
Values custom(Graph& graph, std::string key, CustomKernel kernel, Values inputs,
              const Types& outputs);
const CustomKernel& kernel_of(const Node& node);

// `outputs`, whose gradients reach `inputs` by `rule`, and not by the way that they were computed.
Values with_gradient(const Values& inputs, const Values& outputs, GradientRule rule);

}  // namespace onnxtrain::ops
