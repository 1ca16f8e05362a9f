#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"

// Which ops treat an axis row by row: each row of the output comes from the same row of the inputs.
namespace onnxtrain {

// In place of an axis: every row reads all of the input.
constexpr int kWhole = -1;

// The axis of each input that gives the rows along `axis` of the node's first output, or nothing if
// the node mixes those rows. A dropout counts, though what it draws depends on the row's place.
std::optional<std::vector<int>> input_axes(const Node& node, int axis);

// For such a node: `attrs`, changed so that it makes `length` rows along `axis`.
Attrs with_length(const Node& node, Attrs attrs, int axis, Dim length);

}  // namespace onnxtrain
