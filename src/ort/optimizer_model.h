#pragma once

#include <optional>

#include "onnx/model.h"

namespace onnxtrain {

// The settings in one of ORT's optimizer models.
struct OptimizerModel {
  struct Adam {
    double alpha, beta, epsilon, weight_decay;
    bool corrects_bias;
    bool
        decays_after;  // Mode 1, Hugging Face's. It also leaves epsilon out of the bias correction.
  };

  explicit OptimizerModel(const Model& model);

  std::optional<Adam> adam;  // Otherwise plain SGD.
  std::optional<double> max_norm;
};

}  // namespace onnxtrain
