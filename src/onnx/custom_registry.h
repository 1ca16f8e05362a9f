#pragma once

#include "onnx/model.h"
#include "onnxtrain/custom_ops.h"

namespace onnxtrain {

class GradientDefinition;

// What the user has registered for one op.
struct Customization {
  std::shared_ptr<const CustomOp> op;
  std::shared_ptr<const GradientDefinition> gradient;
  std::set<int64_t> stopped_inputs;
};

// "domain::OpType"
std::string custom_key(const ::onnx::NodeProto& node);

// Empty for most nodes.
Customization customization_of(const ::onnx::NodeProto& node);

// Registers the parts that each has, or throws and registers nothing.
void register_all(const std::map<std::string, Customization>& by_key);

// A written backward pass follows what was registered then, and a Module derives it again from what
// is registered now. So the file lists the former, and the second function throws if any is
// missing.
void record_customizations(Model& model);
void require_recorded_customizations(const Model& model);

}  // namespace onnxtrain
