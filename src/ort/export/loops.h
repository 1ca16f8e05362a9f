#pragma once

#include "ort/export/rules.h"

// Ops that go through an axis step by step become ONNX's Scan, so that the axis can stay dynamic.
namespace onnxtrain {

// Nothing unless the node is such an op.
std::optional<Values> expand_to_loop(const Node& node);

ExportRules loop_rules();

}  // namespace onnxtrain
