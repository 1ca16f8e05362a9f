#include "onnxtrain/loss_scaler.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "base/error.h"

namespace onnxtrain {
namespace {

using Settings = LossScaler::Settings;

// AdamW divides a float32 factor by the square of the scale.
void check_range(const char* name, double scale) {
  if (!(scale >= 0x1p-40 && scale <= 0x1p40))
    fail("{} is {}, but must be from 2^-40 to 2^40", name, scale);
}

void check_scale(const Settings& settings, double scale) {
  check_range("loss_scale", scale);
  if (!settings.automatic_update) return;
  if (scale < settings.min_loss_scale || scale > settings.max_loss_scale) {
    fail("loss_scale is {}, but must be from min_loss_scale, {}, to max_loss_scale, {}", scale,
         settings.min_loss_scale, settings.max_loss_scale);
  }
}

void check(const Settings& settings) {
  check_range("min_loss_scale", settings.min_loss_scale);
  check_range("max_loss_scale", settings.max_loss_scale);
  check_scale(settings, settings.loss_scale);
  if (settings.up_scale_window < 1)
    fail("up_scale_window is {}, but must be at least 1", settings.up_scale_window);
  if (!(settings.growth_factor >= 1 && std::isfinite(settings.growth_factor)))
    fail("growth_factor is {}, but must be finite and at least 1", settings.growth_factor);
  if (!(settings.backoff_factor > 0 && settings.backoff_factor < 1))
    fail("backoff_factor is {}, but must be between 0 and 1", settings.backoff_factor);
  if (settings.patience < 0) fail("patience is {}, but must not be negative", settings.patience);
}

}  // namespace

struct LossScaler::Impl {
  explicit Impl(const Settings& given) : settings(given), state{given.loss_scale} {}

  void count_clean_step() {
    state.stuck_steps = 0;
    if (!settings.automatic_update || ++state.clean_steps < settings.up_scale_window) return;
    state.loss_scale = std::min(state.loss_scale * settings.growth_factor, settings.max_loss_scale);
    state.clean_steps = 0;
  }

  void count_overflow() {
    if (settings.automatic_update && state.loss_scale > settings.min_loss_scale) {
      state.loss_scale =
          std::max(state.loss_scale * settings.backoff_factor, settings.min_loss_scale);
    } else if (state.stuck_steps < settings.patience) {
      ++state.stuck_steps;
    } else {
      fail(
          "the gradients overflow at the {} loss scale of {}{}. Lower {} or the learning rate, or "
          "use the precision bf16",
          settings.automatic_update ? "least" : "static", state.loss_scale,
          state.stuck_steps > 0 ? text(", for {} steps in a row", state.stuck_steps + 1) : "",
          settings.automatic_update ? "min_loss_scale" : "loss_scale");
    }
    state.clean_steps = 0;
    ++state.skipped_steps;
  }

  const Settings settings;
  std::mutex mutex;
  State state;
};

LossScaler::LossScaler(const Settings& settings) : impl_(std::make_shared<Impl>(settings)) {
  check(settings);
}

const Settings& LossScaler::settings() const { return impl_->settings; }

LossScaler::State LossScaler::state() const {
  const std::scoped_lock lock(impl_->mutex);
  return impl_->state;
}

void LossScaler::set_loss_scale(double scale) {
  check_scale(settings(), scale);
  const std::scoped_lock lock(impl_->mutex);
  if (scale != impl_->state.loss_scale) impl_->state.stuck_steps = 0;
  impl_->state.loss_scale = scale;
}

void LossScaler::update(bool all_finite) {
  const std::scoped_lock lock(impl_->mutex);
  all_finite ? impl_->count_clean_step() : impl_->count_overflow();
}

void LossScaler::reset() {
  const std::scoped_lock lock(impl_->mutex);
  impl_->state = {settings().loss_scale};
}

void LossScaler::restore(const State& saved) {
  check_range("loss_scale", saved.loss_scale);
  const std::scoped_lock lock(impl_->mutex);
  const Settings& own = settings();
  const double scale = own.automatic_update
                           ? std::clamp(saved.loss_scale, own.min_loss_scale, own.max_loss_scale)
                           : impl_->state.loss_scale;
  impl_->state = {scale, saved.clean_steps, scale == saved.loss_scale ? saved.stuck_steps : 0,
                  saved.skipped_steps};
}

}  // namespace onnxtrain
