#pragma once

#include "onnx/model.h"
#include "onnx/weights.h"
#include "onnxtrain/options.h"

namespace onnxtrain {

// A weight, and whether this run changes it.
struct Choice {
  Weight weight;
  bool changes = false;
  std::string why_fixed;  // For a parameter or statistic that does not.
};

// All that is decided from the file and the options before any data is seen. `inspect` prints it,
// and a Trainer acts on it.
struct Setup {
  Setup(Model read, const TrainerOptions& options);

  bool trains_anything() const;

  Model model;
  std::string output;               // The model's output that the loss is for.
  std::string prediction;           // What the loss reads: that output, or the logits behind it.
  std::vector<Port> inputs;         // Those that the prediction needs, in order.
  std::vector<Port> unused_inputs;  // Accepted from the user, and ignored.
  std::vector<Choice> choices;
  Names notes;     // Decisions worth knowing.
  Names warnings;  // What will likely train worse than the user expects.
};

}  // namespace onnxtrain
