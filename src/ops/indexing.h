#pragma once

#include "ir/op.h"

// Ops that address elements by int64 indices. Indices from outside go through `check_indices`
// first, and the other ops trust them.
namespace onnxtrain::ops {

extern const Op& kIota;        // dims: the length
extern const Op& kGather;      // ints: the axis
extern const Op& kScatterAdd;  // ints: the axis. dims: the shape of the result

extern const Op& kScatter;  // table, indices, updates. ints: axis 0, then a Combine

// 0, 1, ..., length - 1
Value iota(Graph& graph, Dim length);

// NumPy's `take`: `axis` of the table is replaced by the axes of the indices.
Value gather(Value table, Value indices, int64_t axis);

// The transpose of `gather`: adds each update to its place in a table of zeros.
Value scatter_add(Value updates, Value indices, int64_t axis, Dims table_shape);

enum class Combine : uint8_t { kReplace, kAdd, kMultiply, kMaximum, kMinimum };

// The table, with each update combined into the row that its index names. To replace, the indices
// should differ; where they do not, the last update wins and all get the gradient.
Value scatter(Value table, Value indices, Value updates, Combine combine);

// For each element of `indices`, its position in a flat array of `shape`, where the index gives
// the place along `axis` and the element's own place gives the rest.
Value flat_positions(const Dims& shape, Value indices, int64_t axis);

// NumPy's `take_along_axis`.
Value gather_elements(Value x, Value indices, int64_t axis);

// A table as [outer, length, inner], with `count` indices into its middle axis.
struct TableSizes {
  int64_t outer, length, inner, count;

  TableSizes(const Signature& signature, const Layout& table);
};

}  // namespace onnxtrain::ops
