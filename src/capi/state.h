#pragma once

#include "onnxtrain/checkpoint_state.h"
#include "onnxtrain/onnxtrain_c.h"

struct OnnxtrainState {
  onnxtrain::CheckpointState state;
};
