#include "compile/compile.h"

#include "ir/op.h"
#include "transform/passes.h"

namespace onnxtrain {

std::unique_ptr<Graph> prepare_for_gradient(const Graph& graph, const StepOptions& options) {
  return decompose(*drop_unused_rows(*recognize(graph)),
                   [](const Node& node) { return node.op->gradient == nullptr; });
}

std::shared_ptr<const Schedule> compile(const Graph& graph, const Target& target,
                                        const StepOptions& options) {
  std::unique_ptr<Graph> step =
      decompose(graph, [&](const Node& node) { return !target.has_kernel(node); });
  step = place_copies(*fuse(*recompute(*step)), target);
  step = postpone_gradients(*form_pipelines(*step, target));
  verify(*step);
  return std::make_shared<const Schedule>(std::move(step), target);
}

}  // namespace onnxtrain
