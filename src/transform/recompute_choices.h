#pragma once

#include <string>

#include "transform/saved_values.h"

// The choices of `StepOptions::recompute`: "gelu", "attention", "dropout" and "layers:N".
namespace onnxtrain {

// Throws for any other.
void check_recompute_choices(const std::vector<std::string>& choices);

// Throws if a step with a backward pass has nothing of a kind that is chosen.
Recomputed chosen_by_name(const SavedValues& saved, const std::vector<std::string>& choices);

// Those that apply to this step, with a few numbers of layers.
std::vector<std::string> possible_choices(const SavedValues& saved);

}  // namespace onnxtrain
