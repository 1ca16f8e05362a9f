#pragma once

#include "onnxtrain/checkpoint_state.h"
#include "onnxtrain/loss_scaler.h"

namespace onnxtrain {

// What a checkpoint file of either format holds. Tensors are in the model file's layout.
struct StoredState {
  struct Parameter {
    std::string name;
    Tensor value;  // Empty in a nominal state, but for its type.
    bool requires_grad = false;
  };
  struct Optimizer {
    int64_t step = 0;
    std::optional<double> rate{};                          // The current one.
    std::map<std::string, std::vector<Tensor>> moments{};  // By parameter: the first, the second.
  };

  std::vector<Parameter> parameters;
  bool nominal = false;
  std::optional<Optimizer> optimizer{};
  std::map<std::string, Property> properties{};  // The user's own.
  // What numbers the dropout of the next training step.
  int64_t forward_calls = 0;
  std::optional<LossScaler::State> scaler{};
};

struct ReadState {
  StoredState state;
  CheckpointFormat format;
};

// The tensors own their elements.
ReadState read_state(const Source& checkpoint);

// Gives the format written, which is onnxtrain's wherever ORT's cannot hold the state.
CheckpointFormat write_state(const StoredState& state, const std::filesystem::path& path,
                             CheckpointFormat format);

}  // namespace onnxtrain
