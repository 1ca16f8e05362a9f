#pragma once

#include <span>

#include "ir/rewrite.h"

namespace onnxtrain {

// Adds one node of `op` to the copy in place of `members`, which become its body. Its outputs are
// the values that anything else reads, by the source graph's `uses`.
void outline(GraphCopy& copy, std::span<const Node* const> members, const std::vector<int>& uses,
             const Op& op, Dims dims = {});

}  // namespace onnxtrain
