#include "train/loss_scaling.h"

#include <algorithm>

#include "base/error.h"
#include "train/checkpoint_file.h"

namespace onnxtrain {
namespace {

template <class State, class Visit>
void for_each_number(State& state, const Visit& visit) {
  visit("loss_scale", state.loss_scale);
  visit("clean_steps", state.clean_steps);
  visit("stuck_steps", state.stuck_steps);
  visit("skipped_steps", state.skipped_steps);
}

LossScaler static_scaler(double scale) {
  return LossScaler({.loss_scale = scale, .automatic_update = false});
}

}  // namespace

bool scales_loss(const StepOptions& options) {
  return options.loss_scaler || options.precision == Precision::kFloat16;
}

std::optional<LossScaler> scaler_for(const StepOptions& options) {
  if (options.loss_scaler || !scales_loss(options)) return options.loss_scaler;
  return LossScaler(LossScaler::Settings());
}

std::optional<LossScaler> scaler_for_step(const std::optional<LossScaler>& own,
                                          std::optional<double> given_scale) {
  if (!given_scale) return own;
  if (!own) {
    fail(
        "a loss_scale was given for a step that does not scale its loss. Use the precision fp16, "
        "or a loss scaler");
  }
  return static_scaler(*given_scale);
}

std::optional<LossScaler> scaler_for_trial(const std::optional<LossScaler>& own) {
  if (!own) return std::nullopt;
  LossScaler::Settings settings = own->settings();
  settings.loss_scale = own->loss_scale();
  settings.patience = 0;
  return LossScaler(settings);
}

void record_overflow(LossScaler& scaler, const Names& parameters) {
  try {
    scaler.update(/*all_finite=*/false);
  } catch (const Error& error) {
    fail("for {}, {}", quoted_names(parameters), error.what());
  }
}

ScalerEntries scaler_entries(const LossScaler::State& state) {
  ScalerEntries entries;
  for_each_number(state, [&](const char* key, auto number) { entries[key] = text("{}", number); });
  return entries;
}

std::optional<LossScaler::State> read_scaler_entries(const ScalerEntries& entries) {
  if (!entries.contains("loss_scale")) return std::nullopt;
  const SafeTensors file{entries};
  LossScaler::State state;
  for_each_number(state, [&](const char* key, auto& number) { read_number(file, key, number); });
  static_scaler(state.loss_scale);  // Checks its range.
  if (std::min({state.clean_steps, state.stuck_steps, state.skipped_steps}) < 0)
    fail("its loss scaler's counters are out of range. Use another copy");
  return state;
}

}  // namespace onnxtrain
