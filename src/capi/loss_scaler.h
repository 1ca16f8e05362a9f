#pragma once

#include <optional>

#include "capi/boundary.h"
#include "onnxtrain/loss_scaler.h"

struct OnnxtrainLossScaler {
  onnxtrain::LossScaler scaler;
};

namespace onnxtrain::capi {

inline OnnxtrainLossScaler* handle_for(const std::optional<LossScaler>& scaler) {
  return scaler ? new OnnxtrainLossScaler{*scaler} : nullptr;
}

}  // namespace onnxtrain::capi
