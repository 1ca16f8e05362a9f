#pragma once

#include <optional>

#include "ir/graph.h"

// Values that are known while tracing: constants, and small integer tensors of sizes.
namespace onnxtrain {

Value constant(Graph& graph, Tensor tensor);
Value scalar(Graph& graph, double value, DType dtype);
// A scalar of the same type and graph as `like`.
Value scalar_like(Value like, double value);

// An integer tensor whose elements are sizes.
Value sizes(Graph& graph, Dims elements, Shape shape, DType dtype = DType::kInt64);
// One size as a scalar of the same type and graph as `like`.
Value size_like(Value like, Dim size);

// The number in a constant of one element.
std::optional<double> scalar_value(Value value);

// The elements of a small integer tensor, if they are known as sizes.
std::optional<Dims> known_sizes(Value value);

// Whether a value can be computed from the shapes alone.
bool is_known(Value value);

// A value's elements while tracing. The trace then holds only where they stay the same: the sizes
// that the value depends on are pinned, and if it depends on the data it becomes an assumption.
Tensor compute_known(Value value);

// Constants or sizes to stand for a node's outputs, where its inputs are such and it is small.
std::optional<Values> fold(const Node& node);

}  // namespace onnxtrain
