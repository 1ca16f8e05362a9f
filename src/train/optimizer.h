#pragma once

#include <string_view>
#include <vector>

#include "ir/graph.h"
#include "onnxtrain/options.h"

namespace onnxtrain {

std::string_view name_of(const Optimizer& optimizer);
double learning_rate(const Optimizer& optimizer);

// Throws for a setting that is out of range.
void check_optimizer(const Optimizer& optimizer);

// The arrays that it keeps for each parameter, under PyTorch's names. They start as zeros.
std::vector<std::string_view> slot_names(const Optimizer& optimizer);

struct UpdateInputs {
  Value rate;  // A float64 scalar.
  Value step;  // A float64 scalar that counts this update, so one at first.
  Value weights;
  Value gradient;
  Values slots;
};

// The new weights, then the new slots.
Values build_update(const Optimizer& optimizer, const UpdateInputs& inputs);

}  // namespace onnxtrain
