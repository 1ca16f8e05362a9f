#pragma once

#include "ir/graph.h"

namespace onnxtrain {

// If `y` ends a chain of matmul, scale, bias, softmax, dropout and matmul: the same as one
// attention. Otherwise absent. Any other reader of the scores keeps its part of the chain.
Value match_attention(Value y);

}  // namespace onnxtrain
