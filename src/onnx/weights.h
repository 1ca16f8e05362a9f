#pragma once

#include "onnx/model.h"

namespace onnxtrain {

// A float initializer, and what training should make of it.
struct Weight {
  enum class Role : uint8_t { kParameter, kStatistic, kConstant };

  // Another initializer that holds the same parameter.
  struct Tie {
    std::string name;
    Shape order;  // Its axes are these axes of the weight.
  };

  std::string name;
  std::string original_name;  // In the module that was exported, where that differs.
  Role role = Role::kParameter;
  std::string reason;   // Why it has that role, or what was repaired.
  std::string layer;    // For a statistic: its BatchNormalization node,
  std::string scale;    // and that node's scale.
  Shape storage_order;  // The order of its axes that the kernels want; empty for the file's.
  std::vector<Tie> ties;
};

// Repairs what the exporter merged, and sorts the model's float initializers by their role in
// computing `output`.
std::vector<Weight> find_weights(Model& model, const std::string& output);

// From ONNX's [outputs, inputs, taps...] to the convolution op's [taps..., inputs, outputs].
Shape kernel_order(int rank);

}  // namespace onnxtrain
