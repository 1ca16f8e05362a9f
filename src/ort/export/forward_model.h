#pragma once

#include "onnx/model.h"

// Brings a user's model into the form that a backward pass is appended to.
namespace onnxtrain {

// With its functions inlined, and at an opset that has the backward pass's ops. Of the initializers
// that are also inputs, only `overridable` stay so.
Model open_forward_model(const Source& source, const Names& overridable = {});

// Lowers the opset and the IR version to what ONNX Runtime 1.19 loads. Gives a warning if it
// cannot.
std::optional<std::string> fit_to_ort_training(Model& model);

// Puts each BatchNormalization in training mode, on running statistics that nothing else shares.
// Gives the initializers that hold those.
Names train_batch_norms(Model& model);

// Exporters store equal tensors once, and copy them with Identity. This makes an initializer of
// each such copy among `names`.
void restore_copies(Model& model, const Names& names);

}  // namespace onnxtrain
