#pragma once

#include <functional>
#include <optional>

#include "ir/op.h"
#include "ops/cells.h"
#include "ops/elementwise.h"

// One direction of a recurrent layer. The input's share of the gates is computed beforehand, for
// all steps in one matmul.
namespace onnxtrain::ops {

// The inputs of a Recurrence -> states, saved. ints: the Cell. Only `states` carries a gradient.
extern const Op& kRecurrence;
// The gradient of states, weights, active, states, saved -> the gradients of initial, of given
// and, if the cell scales its products, of those. ints: the Cell
extern const Op& kRecurrenceGrad;

struct Recurrence {
  Value given;    // [steps, batch, gates * width]
  Value weights;  // [gates * width, width]
  Value active;   // bool [steps, batch]. Where it is false, the state stays as it was.
  Value bias;     // [gates * width], added to the product with the weights.
  Value initial;  // [batch, states * width]
};

// A cell that differs from the usual one.
struct CellVariant {
  using Activation = std::function<Value(Value)>;

  Activation gate = sigmoid;
  Activation candidate = tanh;
  Activation squash = tanh;  // Of an LSTM's memory.
  Value peepholes;           // [3, width], or absent.
  bool couples_forget = false;
};

// The initial state and that after each step: [steps + 1, batch, states * width]. A variant is
// unrolled, which pins the number of steps.
Value recur(Cell cell, const Recurrence& inputs, const std::optional<CellVariant>& variant = {});

}  // namespace onnxtrain::ops
