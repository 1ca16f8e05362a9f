#pragma once

#include "onnx/model.h"

// The parts of `write_model`, for models that are not for inference.
namespace onnxtrain {

// Turns off the training mode of Dropout and BatchNormalization.
void to_inference_form(::onnx::ModelProto& model);

void write_unchanged(const Model& model, const std::filesystem::path& path);
std::string serialize(const Model& model);

}  // namespace onnxtrain
