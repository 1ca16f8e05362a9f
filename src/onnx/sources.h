#pragma once

#include "onnx/provenance.h"
#include "onnx/uses.h"
#include "onnx/weights.h"

// From a file's weights back to the PyTorch module's parameters.
namespace onnxtrain {

// Fills in the weight's sources and relatives. `stands_for` is its name there, if already known.
void find_sources(Weight& weight, const std::string& stands_for, const Model& model,
                  const Provenance& provenance, const Links& links);

// A tensor in the weight's layout, under the names and in the layouts of its sources. One without
// any keeps the file's.
TensorMap in_module_terms(const Weight& weight, const Tensor& tensor);

}  // namespace onnxtrain
