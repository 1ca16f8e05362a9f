#pragma once

#include "onnx/amendments.h"
#include "onnx/weights.h"
#include "onnxtrain/options.h"
#include "train/decoder.h"
#include "train/lora.h"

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
  Repairs repairs;
  std::string output;        // The model's output that the loss is for.
  std::string prediction;    // What the loss reads: that output, or the logits behind it.
  std::vector<Port> inputs;  // Those that the prediction needs. The others are ignored.
  Decoder decoder;
  int64_t fixed_batch = 0;  // The file's batch size, if it has one and may be given others.
  bool unbiased_variance;   // For BatchNormalization's running variance.
  std::vector<Choice> choices;
  Adaptation adaptation;
  Amendments amendments;
  Names notes;     // Decisions worth knowing.
  Names warnings;  // What will likely train worse than the user expects.
};

}  // namespace onnxtrain
