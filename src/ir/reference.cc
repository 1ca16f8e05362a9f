#include "ir/reference.h"

#include "ir/op.h"

namespace onnxtrain {
namespace {

Tensor gather_view(const Tensor& source, const Shape& shape, const View& view) {
  const std::byte* first =
      source.data() + view.offset * static_cast<int64_t>(size_of(source.dtype()));
  return Tensor::view(source.dtype(), shape, first, view.strides, std::make_shared<Tensor>(source));
}

Tensor evaluate_elementwise(const Signature& signature, const std::vector<Tensor>& inputs) {
  const Layout& layout = signature.outputs[0];
  std::vector<Tensor> repeated;
  std::vector<const void*> pointers;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const View view{signature.inputs[i].strides_over(layout.shape)};
    pointers.push_back(repeated.emplace_back(gather_view(inputs[i], layout.shape, view)).data());
  }
  Tensor output = Tensor::uninitialized(layout.dtype, layout.shape);
  signature.node->op->element_loop (*signature.node)(pointers.data(), output.data(), output.size());
  return output;
}

std::vector<Tensor> evaluate_primitive(const Signature& signature,
                                       const std::vector<Tensor>& inputs) {
  std::vector<Tensor> outputs;
  std::vector<void*> pointers;
  pointers.reserve(inputs.size() + signature.outputs.size());
  for (const Tensor& input : inputs) pointers.push_back(input.data());
  for (const Layout& layout : signature.outputs) {
    pointers.push_back(
        outputs.emplace_back(Tensor::uninitialized(layout.dtype, layout.shape)).data());
  }
  signature.node->op->evaluate(signature, {pointers.data(), pointers.data() + inputs.size()});
  return outputs;
}

std::vector<Tensor> evaluate_composite(const Node& node, const std::vector<Tensor>& inputs,
                                       const Binding& binding) {
  Graph graph;
  for (const Tensor& input : inputs) graph.add_input("", {input.dtype(), to_dims(input.shape())});
  Attrs attrs = node.attrs;
  attrs.dims = to_dims(binding(attrs.dims));
  graph.outputs = node.op->decompose(graph.inputs(), attrs);
  return evaluate(graph, inputs);
}

}  // namespace

std::vector<Tensor> evaluate(const Node& node, const std::vector<Tensor>& inputs,
                             const Binding& binding) {
  const Op& op = *node.op;
  if (&op == &kConstant) return {node.attrs.tensor};
  if (op.decompose != nullptr) return evaluate_composite(node, inputs, binding);
  const Signature signature = dense_signature(node, binding);
  if (op.element_loop != nullptr) return {evaluate_elementwise(signature, inputs)};
  if (op.view != nullptr) {
    return {gather_view(inputs[0], signature.outputs[0].shape, op.view(signature))};
  }
  return evaluate_primitive(signature, inputs);
}

std::vector<Tensor> evaluate(const Graph& graph, const std::vector<Tensor>& inputs,
                             const Binding& binding) {
  std::vector<Tensor> tensors(graph.value_count());
  const auto look_up = [&](const Values& values) {
    std::vector<Tensor> found;
    for (const Value value : values) found.push_back(tensors[value.id()]);
    return found;
  };
  const std::vector<bool> live = live_nodes(graph, graph.outputs);
  for (const Node& node : graph.nodes()) {
    if (!live[node.id]) continue;
    std::ranges::move(node.op == &kInput ? std::vector{inputs[node.attrs.ints[0]]}
                                         : evaluate(node, look_up(node.inputs), binding),
                      tensors.begin() + node.first_value);
  }
  return look_up(graph.outputs);
}

}  // namespace onnxtrain
