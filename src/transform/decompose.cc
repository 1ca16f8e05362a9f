#include "ir/op.h"
#include "ir/rewrite.h"
#include "transform/passes.h"

namespace onnxtrain {

std::unique_ptr<Graph> decompose(const Graph& graph,
                                 const std::function<bool(const Node&)>& chosen) {
  const auto is_chosen = [&](const Node& node) {
    return node.op->decompose != nullptr && chosen(node);
  };
  std::unique_ptr<Graph> result =
      rewrite(graph, [&](const Node& old, const Values& inputs) -> std::optional<Values> {
        if (!is_chosen(old)) return std::nullopt;
        return old.op->decompose(inputs, old.attrs);
      });
  // A decomposition may use other composites. That nests only as deep as the ops are written.
  return std::ranges::any_of(result->nodes(), is_chosen) ? decompose(*result, chosen)
                                                         : std::move(result);
}

}  // namespace onnxtrain
