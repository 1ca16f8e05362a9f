#pragma once

#include <optional>

#include "ir/graph.h"

namespace onnxtrain::ops {

// Class indices as a loss takes them: checked, and with some left out.
struct Labels {
  // `class_weights` may be absent.
  Labels(Value given, Value scores, Value class_weights, std::optional<int64_t> ignored);

  Value total_weight() const;

  Value indices;  // Zero where they are left out.
  Value kept;
  Value weights;  // Of each label's class, or the scalar one.
};

}  // namespace onnxtrain::ops
