#include "base/error.h"
#include "ir/graph.h"
#include "ir/op.h"

namespace onnxtrain {
namespace {

std::string names_of(const Values& values) {
  std::vector<std::string> names;
  for (const Value value : values) names.push_back(text("%{}", value.id()));
  return join(names);
}

std::string describe(const Attrs& attrs) {
  std::string result;
  if (!attrs.label.empty()) result += text(" '{}'", attrs.label);
  if (!attrs.ints.empty()) result += " " + to_string(attrs.ints);
  for (const Dim dim : attrs.dims) result += " " + to_string(dim);
  for (const double number : attrs.floats) result += text(" {}", number);
  if (attrs.tensor.size() == 1) result += text(" {}", attrs.tensor.item());
  if (attrs.body) {
    std::vector<std::string> names;
    for (const Node& node : attrs.body->nodes()) {
      if (!is_leaf(node)) names.emplace_back(node.op->name);
    }
    result += text(" {{{}}}", join(names, " "));
  }
  return result;
}

}  // namespace

std::string to_string(const Type& type) {
  return text("{}{}", name_of(type.dtype), to_string(type.shape));
}

std::string to_string(const Graph& graph) {
  const std::vector<bool> live = live_nodes(graph, graph.results());
  std::string result;
  for (const Node& node : graph.nodes()) {
    if (!live[node.id]) continue;
    result += text("{} = {}({}){} : {}\n", names_of(node.outputs()), node.op->name,
                   names_of(node.inputs), describe(node.attrs), to_string(node.types[0]));
  }
  for (const Update& update : graph.updates) {
    result += text("%{} <- %{}\n", update.state.id(), update.value.id());
  }
  return result + text("return {}\n", names_of(graph.outputs));
}

}  // namespace onnxtrain
