#pragma once

#include "ir/op.h"

// Reductions. They keep the reduced axes, with size one.
namespace onnxtrain::ops {

extern const Op& kReduceSum;  // ints: the axes, ascending
extern const Op& kReduceMax;
extern const Op& kReduceMin;
extern const Op& kReduceProduct;
extern const Op& kArgMax;      // Along the last axis.
extern const Op& kTopIndices;  // Along the last axis. dims: how many
extern const Op& kSquaredNorms;

Value reduce_sum(Value x, Shape axes);
Value reduce_max(Value x, Shape axes);
Value reduce_min(Value x, Shape axes);
Value reduce_product(Value x, Shape axes);
Value reduce_mean(Value x, const Shape& axes);

// The sum of all elements, as a scalar.
Value sum_all(Value x);

// Undoes a broadcast of `shape` by summing.
Value sum_to(Value x, const Dims& shape);

// The first position of the greatest element, as int64.
Value arg_max(Value x, int64_t axis);

// The positions of the `count` greatest elements of each row, greatest first. NaN is the greatest.
Value top_indices(Value x, Dim count);

// A float64 vector: each input's sum of squares.
Value squared_norms(const Values& inputs);

// Whether the node sums over leading axes only, so that it adds up whole rows.
bool sums_rows(const Node& node);

}  // namespace onnxtrain::ops
