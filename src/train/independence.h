#pragma once

#include <functional>
#include <span>
#include <vector>

#include "onnxtrain/tensor.h"

namespace onnxtrain {

// Runs the model in evaluation mode, and gives its prediction.
using Predictor = std::function<Tensor(std::span<const Tensor> data)>;

// Whether a made-up row gets the same prediction in another place among other rows. The trial has
// `rows` rows that are otherwise shaped like `data`.
bool rows_are_independent(std::span<const Tensor> data, int64_t rows, const Predictor& predict);

}  // namespace onnxtrain
