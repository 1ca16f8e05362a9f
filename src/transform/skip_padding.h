#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace onnxtrain {

// Computes only the tokens that can affect the results: not those whose label is ignored, in the
// head, and not padding, anywhere. How many there are is a new named axis, whose size `peek` gives
// under the index kRowCounts. The data are the graph's first inputs.
std::unique_ptr<Graph> skip_padding(std::unique_ptr<Graph> graph, size_t data_count,
                                    const Peek& peek);

// Sentences on what that pass leaves out of the graph, and on why not more.
std::vector<std::string> describe_skipping(const Graph& graph, size_t data_count);

}  // namespace onnxtrain
