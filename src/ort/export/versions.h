#pragma once

#include "onnx/model.h"

// ONNX's own converters, on a Model.
namespace onnxtrain {

void inline_functions(Model& model);

// A failure leaves the model as it was.
void convert_opset(Model& model, int opset);

}  // namespace onnxtrain
