#pragma once

#include <map>

#include "onnx/model.h"
#include "onnxtrain/step_options.h"

// How a Trainer and a Module use a LossScaler.
namespace onnxtrain {

bool scales_loss(const StepOptions& options);

// The one in the options, or else fp16's default.
std::optional<LossScaler> scaler_for(const StepOptions& options);

// A run's own scaler, unless the caller gives the step's scale and so watches for overflow itself.
std::optional<LossScaler> scaler_for_step(const std::optional<LossScaler>& own,
                                          std::optional<double> given_scale);

// A separate scaler at the same scale, which throws as soon as that cannot fall.
std::optional<LossScaler> scaler_for_trial(const std::optional<LossScaler>& own);

// Updates the scaler. If that gives up, the error names the parameters that overflowed.
void record_overflow(LossScaler& scaler, const Names& parameters);

// As entries of a checkpoint.
using ScalerEntries = std::map<std::string, std::string>;
ScalerEntries scaler_entries(const LossScaler::State& state);
std::optional<LossScaler::State> read_scaler_entries(const ScalerEntries& entries);

}  // namespace onnxtrain
