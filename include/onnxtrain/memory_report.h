#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "onnxtrain/error.h"

namespace onnxtrain {

/// What a training step on one batch needs, in bytes.
struct ONNXTRAIN_API MemoryReport {
  /// One way to run the step.
  struct Choice {
    std::string name;
    int64_t activations = 0;  ///< With the gradients and the kernels' scratch memory.
    double extra_time = 0;    ///< An estimate: 0.25 is a quarter more than with everything kept.
  };

  /// The least `memory_limit` that allows this choice.
  int64_t total(const Choice& choice) const {
    return weights + optimizer_state + choice.activations;
  }
  std::string table() const;

  int64_t weights = 0;  ///< With frozen ones, statistics and constants.
  int64_t optimizer_state = 0;
  Choice plain;                 ///< With everything kept.
  std::vector<Choice> choices;  ///< Each on its own.
  Choice least;                 ///< The smallest that the planner finds.
  /// What the trainer's own options come to; nothing if its limit cannot be met.
  std::optional<Choice> planned;
};

}  // namespace onnxtrain
