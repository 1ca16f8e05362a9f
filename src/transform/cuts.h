#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"
#include "transform/row_wise.h"

// How a node of a differentiated step can be computed a few rows at a time. An op with no rule here
// is never cut, so whatever is cut is exact.
namespace onnxtrain {

// In place of an axis: the value is the sum of what the parts give.
constexpr int kSummed = -2;

// Where the rows lie in a value: `axis` is [outer, rows, inner] flattened.
struct Cut {
  int axis = kWhole;
  Dim outer = 1;

  bool has_rows() const { return axis >= 0; }
  bool agrees_with(const Cut& other) const {
    return axis == other.axis && holds_equal(outer, other.outer);
  }
};

struct NodeCuts {
  std::vector<Cut> inputs, outputs;
};

// What follows for a node if one input has `rows` rows at `cut`; nothing if the node mixes them.
std::optional<NodeCuts> cuts_from(const Node& node, int input, const Cut& cut, Dim rows);

// Some consecutive rows out of `rows`.
struct Part {
  Dim rows, start, length;

  // This part of `whole`.
  Value of(Value whole, const Cut& cut) const;
  // Applies the node's op to this part of its inputs. Dropout draws what it would for the whole.
  Values apply(const Node& node, const NodeCuts& cuts, Values inputs) const;
};

// The value of shape `shape` that has these parts.
Value join_parts(const Values& values, const std::vector<Part>& parts, const Cut& cut,
                 const Dims& shape);

// total + part, where `total` may be absent. It is done at once and in place, so that the sums over
// any number of parts take the memory of one.
Value add_part(Value total, Value part);

}  // namespace onnxtrain
