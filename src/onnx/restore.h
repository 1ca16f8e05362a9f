#pragma once

#include "onnx/model.h"
#include "onnx/repairs.h"

namespace onnxtrain {

// An initializer that the file did not have.
struct Restored {
  std::string reason;
  std::string stands_for;  // The module's name for it, if that is known.
  bool is_constant = false;
};

// PyTorch's exporters store tensors that happen to be equal only once, and drop biases that are
// zero, as a new model's are. Others keep weights in Constant nodes. This gives each parameter its
// own initializer, which changes no output.
std::map<std::string, Restored> restore_initializers(Model& model, const Repairs& repairs);

}  // namespace onnxtrain
