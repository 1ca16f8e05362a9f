#pragma once

#include "onnx/model.h"
#include "onnxtrain/artifacts.h"
#include "ort/stored_state.h"

namespace onnxtrain {

// The artifacts of ONNX Runtime Training that depend on the model, in memory.
struct TrainingSet {
  Model training, eval;
  StoredState state;
  Names warnings;
};

TrainingSet build_training_set(const Source& source, const ArtifactOptions& options);

}  // namespace onnxtrain
