#pragma once

#include "onnxtrain/step_options.h"

namespace onnxtrain {

// The loss scaling of the Modules on one state, which share their gradients.
class SharedScaling {
 public:
  explicit SharedScaling(std::optional<LossScaler::State> loaded) : loaded_(loaded) {}

  // The scaler for a new Module, which continues from the checkpoint or from an earlier Module.
  std::optional<LossScaler> join(const StepOptions& options);
  std::optional<LossScaler::State> to_stored() const;

  // Notes a training step, which replaced the gradients or added to them.
  void note_step(const std::optional<LossScaler>& scaler, bool loss_is_finite, bool replaced);
  // The scaler that answers for the current gradients. None does after a loss that is not finite.
  LossScaler* scaler_of_gradients() { return losses_are_finite_ && used_ ? &*used_ : nullptr; }

 private:
  std::optional<LossScaler::State> loaded_;
  std::optional<LossScaler> latest_, used_;
  bool losses_are_finite_ = true;
};

}  // namespace onnxtrain
