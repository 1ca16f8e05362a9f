#pragma once

#include "ir/graph.h"
#include "onnxtrain/options.h"

namespace onnxtrain {

// A batch's loss is sum / weight. The parts stay apart so that batches can be pooled exactly.
// All are scalars.
struct LossTerms {
  Value sum;
  Value weight;
  Value correct;  // Absent where accuracy means nothing.
  Value counted;
};

// False for a loss that the model computes itself.
bool is_built_in(const Loss& loss);

inline bool is_causal_lm(const Loss& loss) { return loss.name == "causal_lm"; }
inline bool is_cross_entropy(const Loss& loss) {
  return loss.name == "cross_entropy" || is_causal_lm(loss);
}

// Throws for a setting that is out of range, or that this loss does not have.
void check_loss(const Loss& loss);

// `target` is as the user gave it, in any type, but already shifted for causal_lm.
// It is absent for a loss that is not built in.
LossTerms build_loss(const Loss& loss, Value prediction, Value target);

}  // namespace onnxtrain
