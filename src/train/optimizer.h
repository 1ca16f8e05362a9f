#pragma once

#include <string_view>
#include <vector>

#include "ir/graph.h"
#include "onnxtrain/options.h"
#include "ops/round_at_random.h"

namespace onnxtrain {

std::string_view name_of(const Optimizer& optimizer);
double learning_rate(const Optimizer& optimizer);

// Throws for a setting that is out of range.
void check_optimizer(const Optimizer& optimizer);

// The arrays that it keeps for each parameter, under PyTorch's names. They start as zeros.
std::vector<std::string_view> slot_names(const Optimizer& optimizer);
DType slot_dtype(const Optimizer& optimizer, DType weights);

struct UpdateInputs {
  Value rate;  // A float64 scalar.
  Value step;  // A float64 scalar that counts this update, so one at first.
  Value weights;
  Value gradient;
  Values slots;
  Value loss_scale{};  // A float64 scalar that the gradient is to be divided by, if any.
  ops::Draws draws{};  // For slots in 16 bits.
};

// `gradient`, divided by the scale if there is one.
Value unscaled(Value gradient, Value loss_scale);

// For the moments of the parameter with this index. They differ from any node's.
inline ops::Draws moment_draws(Value key, size_t index) {
  return {key, -1 - static_cast<int64_t>(index)};
}

// The new weights, then the new slots.
Values build_update(const Optimizer& optimizer, const UpdateInputs& inputs);

}  // namespace onnxtrain
