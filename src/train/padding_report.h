#pragma once

#include "train/setup.h"

namespace onnxtrain {

// For `inspect`: sentences on which tokens a training step skips, and on why not more. A model
// without sequences has none.
Names describe_padding(const Setup& setup, const TrainerOptions& options);

}  // namespace onnxtrain
