#pragma once

#include "ir/dim.h"
#include "onnxtrain/custom_ops.h"

namespace onnxtrain {

// A Dim that keeps its expression alive, since a user's rule may hold it after the trace.
struct Size::Impl {
  Dim dim;
  std::shared_ptr<Axes> axes;  // Null for a constant.
};

Size to_size(Dim dim, std::shared_ptr<Axes> axes);
// Throws if the size comes from another trace.
Dim to_dim(const Size& size, const std::shared_ptr<Axes>& axes);

}  // namespace onnxtrain
