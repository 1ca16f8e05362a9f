#pragma once

#include "onnx/model.h"

namespace onnxtrain {

// ORT's SoftmaxCrossEntropyLoss ignores the label -1 unless it is told another, which ONNX's does
// not. This tells each such node so.
void ignore_label_minus_one(Model& model);

}  // namespace onnxtrain
