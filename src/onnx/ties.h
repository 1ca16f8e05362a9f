#pragma once

#include "onnx/uses.h"
#include "onnx/weights.h"

namespace onnxtrain {

// Exporters copy a parameter for each transposed or repeated use. This makes each such copy a tie
// of the first, and takes it off the list.
void tie_copies(std::vector<Weight>& weights, const Model& model, const Links& links);

// Weights that claim one name are pieces of that parameter, so it becomes a relative of each.
void demote_shared_names(std::vector<Weight>& weights);

}  // namespace onnxtrain
