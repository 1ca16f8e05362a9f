#pragma once

#include <span>

#include "runtime/backend.h"

// A step that skips padding has a named axis for each count of tokens, after those of its data.
namespace onnxtrain {

// The sizes that those axes were traced with. Any other step has none.
Shape traced_row_counts(const Graph& step);

// Their sizes for a batch. It runs only the first few nodes, for which any counts may be bound.
Shape count_rows(const Graph& step, const Binding& binding, std::span<void* const> inputs,
                 Backend& backend);

}  // namespace onnxtrain
