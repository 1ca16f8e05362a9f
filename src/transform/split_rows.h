#pragma once

#include <memory>

#include "ir/graph.h"

// Passes that take some rows through both the forward and the backward pass before the next rows,
// so that the two phases take turns. They work on a differentiated step, and change only the order
// of its sums. Whatever couples rows, such as a training BatchNorm, stays whole, and so does all
// that leads to it.
namespace onnxtrain {

// The rows of the batch, which is the graph's first `data_count` inputs.
int64_t batch_rows(const Graph& graph, size_t data_count);
std::unique_ptr<Graph> split_batch(const Graph& graph, size_t data_count, int64_t parts);
// Given a step and the same in two parts: whether a fair share of its products were split.
bool splits_much(const Graph& whole, const Graph& halves);

// The scores that a cross-entropy reads, with the product that makes them and their gradients.
struct HeadSize {
  int64_t rows = 0;
  int64_t bytes = 0;
};

HeadSize largest_head(const Graph& graph);
// Splits each head that has enough rows.
std::unique_ptr<Graph> split_heads(const Graph& graph, int64_t parts);

}  // namespace onnxtrain
