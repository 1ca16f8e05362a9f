#include "ir/rewrite.h"
#include "ops/approximate_gelu.h"
#include "transform/passes.h"

namespace onnxtrain {

std::unique_ptr<Graph> approximate_gelus(const Graph& graph) {
  return rewrite(graph, [](const Node& old, const Values& inputs) -> std::optional<Values> {
    if (old.op != &ops::kGelu) return std::nullopt;
    return Values{ops::approximate_gelu(inputs[0])};
  });
}

}  // namespace onnxtrain
