#pragma once

#include "onnx/model.h"
#include "onnxtrain/artifacts.h"

namespace onnxtrain {

// ONNX Runtime Training's optimizer graph with its default settings, at the versions of `like`.
Model optimizer_graph(OptimType type, const Model& like);

}  // namespace onnxtrain
