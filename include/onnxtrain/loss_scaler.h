#pragma once

#include <cstdint>
#include <memory>

#include "onnxtrain/error.h"

namespace onnxtrain {

/// Multiplies the loss before the backward pass, so that small gradients survive in float16. A step
/// whose gradients overflow is skipped. Copies share one scaler, so the caller's follows the run.
class ONNXTRAIN_API LossScaler {
 public:
  struct Settings {
    double loss_scale = 0x1p16;      ///< At the start.
    bool automatic_update = true;    ///< Without it the scale is static.
    int64_t up_scale_window = 2000;  ///< The clean steps in a row after which the scale grows.
    double min_loss_scale = 1;
    double max_loss_scale = 0x1p24;
    double growth_factor = 2;
    double backoff_factor = 0.5;
    /// How many steps in a row may be skipped at a scale that cannot fall. One more is an error.
    int64_t patience = 16;
  };

  /// What a checkpoint keeps.
  struct State {
    double loss_scale = 1;
    int64_t clean_steps = 0;    ///< In a row, since the scale last grew.
    int64_t stuck_steps = 0;    ///< Skipped in a row, at a scale that cannot fall.
    int64_t skipped_steps = 0;  ///< In all.
  };

  explicit LossScaler(const Settings& settings);

  const Settings& settings() const;
  State state() const;
  /// The scale of the next step.
  double loss_scale() const { return state().loss_scale; }
  void set_loss_scale(double scale);

  /// Takes the outcome of a step. A Trainer and a ModuleOptimizer call it themselves.
  void update(bool all_finite);
  /// Goes back to the start.
  void reset();
  /// Continues a run. The scale is brought within this scaler's bounds, and a static one stays.
  void restore(const State& saved);

 private:
  struct Impl;

  std::shared_ptr<Impl> impl_;
};

}  // namespace onnxtrain
