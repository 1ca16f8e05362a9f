#include "ort/shared_scaling.h"

#include "train/loss_scaling.h"

namespace onnxtrain {

std::optional<LossScaler> SharedScaling::join(const StepOptions& options) {
  if (!scales_loss(options)) return std::nullopt;
  if (latest_ && !options.loss_scaler) return latest_;
  const std::optional<LossScaler::State> so_far = to_stored();
  latest_ = scaler_for(options);
  if (latest_ && so_far) latest_->restore(*so_far);
  return latest_;
}

std::optional<LossScaler::State> SharedScaling::to_stored() const {
  return latest_ ? latest_->state() : loaded_;
}

void SharedScaling::note_step(const std::optional<LossScaler>& scaler, bool loss_is_finite,
                              bool replaced) {
  used_ = scaler;
  losses_are_finite_ = loss_is_finite && (replaced || losses_are_finite_);
}

}  // namespace onnxtrain
