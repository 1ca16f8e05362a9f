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

}  // namespace onnxtrain
