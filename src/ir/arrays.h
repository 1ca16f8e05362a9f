#pragma once

#include "ir/op.h"

// Questions about the memory behind a value.
namespace onnxtrain {

// The value whose memory a view shows.
inline Value base_of(Value value) {
  while (value.node().op->view != nullptr) value = value.operand(0);
  return value;
}

// Not by the traced numbers, since the first batch must not decide how later ones are rounded.
inline bool is_large(Value value) {
  constexpr int64_t kLeastSize = 1 << 14;
  return !value.size().is_constant() || value.size().hint() >= kLeastSize;
}

}  // namespace onnxtrain
