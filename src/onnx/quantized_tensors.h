#pragma once

#include <array>

#include "onnx/provenance.h"

namespace onnxtrain {

// The names that hold a quantization's codes, scales or zero points, each with why it does not
// train.
std::map<std::string, const char*> find_quantized_tensors(const Model& model);

// The name, the type and that reason, for each of them that is an initializer and has no Weight.
std::vector<std::array<std::string, 3>> describe_quantized_integers(const Model& model);

// What the module, or else the file, called an initializer before ONNX Runtime's tools quantized
// it.
std::string name_before_quantization(std::string name, const Provenance& provenance);

}  // namespace onnxtrain
