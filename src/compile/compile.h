#pragma once

#include <memory>

#include "onnxtrain/step_options.h"
#include "runtime/schedule.h"

namespace onnxtrain {

// Readies a traced forward graph for `differentiate`.
std::unique_ptr<Graph> prepare_for_gradient(const Graph& graph, const StepOptions& options = {});

// Takes a whole step through the remaining passes. The result serves any sizes that its guards
// allow. Here `keep_float32` holds origins, as `with_kept_nodes` leaves it.
std::shared_ptr<const Schedule> compile(const Graph& graph, const Target& target,
                                        const StepOptions& options = {});

}  // namespace onnxtrain
