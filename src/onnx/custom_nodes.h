#pragma once

#include "onnx/custom_registry.h"
#include "onnx/node.h"

// Lowers nodes with what the user has registered for their ops.
namespace onnxtrain {

// The node with the values of the attributes that it takes from an enclosing function.
::onnx::NodeProto with_resolved_attributes(const ::onnx::NodeProto& proto, const OnnxNode& node);

Results lower_custom_op(const ::onnx::NodeProto& proto, const OnnxNode& node,
                        std::shared_ptr<const CustomOp> op);

// The ONNX node that a kCustom node came from. Its absent inputs have empty names.
const ::onnx::NodeProto& source_of_custom(const Node& node);

// The inputs, with no gradient for those at these positions.
Results with_stopped_edges(Results inputs, const std::set<int64_t>& positions);

// The node's outputs, whose gradients now follow the definition.
Results with_defined_gradient(const ::onnx::NodeProto& proto, const OnnxNode& node,
                              std::shared_ptr<const GradientDefinition> definition,
                              Results outputs);

}  // namespace onnxtrain
