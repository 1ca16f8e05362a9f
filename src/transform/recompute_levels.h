#pragma once

#include "transform/saved_values.h"

namespace onnxtrain {

// Sets of nodes to recompute besides `given`, which by an estimate need less and less memory. Each
// takes what is cheapest for its bytes first, and keeps enough that the rest need not all come back
// at once.
std::vector<Recomputed> recompute_levels(const SavedValues& saved, const Recomputed& given,
                                         const Target& target);

}  // namespace onnxtrain
