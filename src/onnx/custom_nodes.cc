#include "onnx/custom_nodes.h"

#include <onnx/onnx_pb.h>

#include "base/error.h"
#include "ir/constants.h"
#include "onnx/custom_size.h"
#include "onnx/gradient_definition.h"
#include "onnx/tensors.h"
#include "onnx/walk.h"
#include "ops/custom.h"
#include "ops/detach.h"
#include "ops/movement.h"

namespace onnxtrain {
namespace {

CustomAttribute attribute_from(const ::onnx::AttributeProto& proto) {
  using Proto = ::onnx::AttributeProto;
  switch (proto.type()) {
    case Proto::INT:
      return proto.i();
    case Proto::FLOAT:
      return proto.f();
    case Proto::STRING:
      return proto.s();
    case Proto::INTS:
      return Shape(proto.ints().begin(), proto.ints().end());
    case Proto::FLOATS:
      return std::vector<float>(proto.floats().begin(), proto.floats().end());
    case Proto::STRINGS:
      return Names(proto.strings().begin(), proto.strings().end());
    case Proto::TENSOR: {
      const Tensor tensor = read_tensor(proto.t());
      return tensor.to(working_dtype(tensor.dtype()));
    }
    default:
      fail("its attribute '{}' is not a number, a string, a list of those or a tensor",
           proto.name());
  }
}

// A custom op at one node.
struct NodeKernel {
  std::shared_ptr<const CustomOp> op;
  ::onnx::NodeProto proto;
  CustomAttributes attributes;

  void operator()(std::span<const Tensor> present, std::span<const Tensor> outputs) const {
    std::vector<Tensor> inputs;
    auto next = present.begin();
    for (const std::string& name : proto.input())
      inputs.push_back(name.empty() ? Tensor() : *next++);
    op->compute(inputs, outputs, attributes);
  }
};

Types output_types(const NodeKernel& kernel, const OnnxNode& node) {
  if (!kernel.op->output_types) {
    if (!node.has_input(0))
      fail("it has no first input for its outputs to be like. Register it with output_types");
    return Types(node.output_count(), node.input(0).type());
  }
  const std::shared_ptr<Axes>& axes = node.graph().axes();
  std::vector<std::optional<TensorType>> inputs(node.input_count());
  for (int i = 0; i < node.input_count(); ++i) {
    if (!node.has_input(i)) continue;
    TensorType& type = inputs[i].emplace(TensorType{node.input(i).dtype()});
    for (const Dim dim : node.input(i).shape()) type.shape.push_back(to_size(dim, axes));
  }
  Types types;
  for (const TensorType& given :
       kernel.op->output_types(inputs, node.output_count(), kernel.attributes)) {
    Type& type = types.emplace_back(Type{working_dtype(given.dtype)});
    for (const Size& size : given.shape) type.shape.push_back(to_dim(size, axes));
    if (std::ranges::any_of(type.shape, [](Dim dim) { return holds_less(dim, 0); }))
      fail("its output_types gives {}, which has a negative size", to_string(type));
  }
  if (std::ssize(types) < node.output_count())
    fail("it has {} outputs, but its output_types gives {}", node.output_count(), types.size());
  return types;
}

// A result may keep the shape that its input was broadcast to.
bool fits_as_gradient(Value gradient, Value input) {
  if (!gradient || gradient.dtype() != input.dtype() || gradient.rank() < input.rank())
    return false;
  for (int axis = -1; axis >= -input.rank(); --axis) {
    if (!holds_equal(input.dim(axis), gradient.dim(axis)) && !holds_equal(input.dim(axis), 1))
      return false;
  }
  return true;
}

// A gradient definition at one node. It is lowered as a model of its own, in the backward pass.
struct NodeGradient {
  std::shared_ptr<const GradientDefinition> definition;
  ::onnx::NodeProto forward;
  google::protobuf::RepeatedPtrField<::onnx::OperatorSetIdProto> opsets;
  // Where the request's inputs and outputs are among the node's, some of which may be absent.
  std::vector<int> input_places, output_places;

  Values operator()(const ops::GradientRequest& request) const {
    Graph& graph = request.outputs[0].graph();
    const Origin origin = graph.origin;
    try {
      Values gradients = trace(request, graph);
      graph.origin = origin;
      return gradients;
    } catch (const Error& error) {
      fail("{}: {}", origin ? *origin : describe(forward), error.what());
    }
  }

  Model model_for(const ops::GradientRequest& request) const {
    GradientDefinition::ElementTypes types{std::vector<int>(forward.input_size()),
                                           std::vector<int>(forward.output_size())};
    for (size_t i = 0; i < input_places.size(); ++i)
      types.inputs[input_places[i]] = onnx_number(request.inputs[i].dtype());
    for (size_t i = 0; i < output_places.size(); ++i)
      types.outputs[output_places[i]] = onnx_number(request.outputs[i].dtype());
    Model model{text("the gradient definition of '{}'", custom_key(forward)),
                std::make_shared<::onnx::ModelProto>()};
    *model.proto->mutable_opset_import() = opsets;
    definition->instantiate(forward, types, *model.proto->mutable_graph());
    return model;
  }

  std::map<std::string, Traced> names_for(const ops::GradientRequest& request) const {
    std::map<std::string, Traced> bound;
    for (int i = 0; i < forward.input_size(); ++i) bound[text("I({})", i)] = {};
    for (size_t i = 0; i < input_places.size(); ++i)
      bound[text("I({})", input_places[i])] = request.inputs[i];
    for (size_t i = 0; i < output_places.size(); ++i) {
      const Value gradient = request.output_gradients[i];
      bound[text("O({})", output_places[i])] = request.outputs[i];
      bound[text("GO({})", output_places[i])] =
          gradient ? gradient : ops::full_like(request.outputs[i], 0);
    }
    return bound;
  }

  Values trace(const ops::GradientRequest& request, Graph& graph) const {
    const Model model = model_for(request);
    const std::map<std::string, Traced> bound = names_for(request);
    Names wanted;
    for (size_t i = 0; i < input_places.size(); ++i) {
      if (request.wanted[i]) wanted.push_back(text("GI({})", input_places[i]));
    }
    for (const std::string& name : needed_sources(model.proto->graph(), wanted)) {
      if (name.starts_with("GI(")) {
        fail(
            "{} does not compute {}, though that input depends on what trains. Add it, or stop "
            "the gradient there with register_custom_stop_gradient_edges",
            model.label, name);
      }
      if (!bound.contains(name))
        fail("{} reads {}, which the node does not have", model.label, name);
    }
    check_nodes(model, wanted);
    Tracing tracing{graph, Tracing::Mode::kAsWritten, scalar(graph, 0, DType::kInt64)};
    const Results results = lower(model, tracing, bound, wanted);

    Values gradients(input_places.size());
    for (size_t i = 0, next = 0; i < gradients.size(); ++i) {
      if (!request.wanted[i]) continue;
      gradients[i] = results[next++].tensor;
      if (fits_as_gradient(gradients[i], request.inputs[i])) continue;
      fail("{} makes GI({}) {}, but that input is {}", model.label, input_places[i],
           gradients[i] ? to_string(gradients[i].type()) : "a sequence",
           to_string(request.inputs[i].type()));
    }
    return gradients;
  }
};

}  // namespace

::onnx::NodeProto with_resolved_attributes(const ::onnx::NodeProto& proto, const OnnxNode& node) {
  ::onnx::NodeProto resolved = proto;
  resolved.clear_attribute();
  for (const auto& attribute : proto.attribute()) {
    if (const auto* value = node.find(attribute.name())) {
      resolved.add_attribute()->CopyFrom(*value);
      resolved.mutable_attribute()->rbegin()->set_name(attribute.name());
    }
  }
  return resolved;
}

Results lower_custom_op(const ::onnx::NodeProto& proto, const OnnxNode& node,
                        std::shared_ptr<const CustomOp> op) {
  NodeKernel kernel{std::move(op), with_resolved_attributes(proto, node)};
  for (const ::onnx::AttributeProto& attribute : kernel.proto.attribute())
    kernel.attributes[attribute.name()] = attribute_from(attribute);
  Values inputs;
  for (int i = 0; i < node.input_count(); ++i)
    node.has_input(i) ? inputs.push_back(node.input(i)) : kernel.proto.set_input(i, "");
  if (node.output_count() == 0) return {};
  const Types types = output_types(kernel, node);
  const Values outputs =
      ops::custom(node.graph(), custom_key(proto), std::move(kernel), std::move(inputs), types);
  return {outputs.begin(), outputs.end()};
}

const ::onnx::NodeProto& source_of_custom(const Node& node) {
  return ops::kernel_of(node).target<NodeKernel>()->proto;
}

Results with_stopped_edges(Results inputs, const std::set<int64_t>& positions) {
  for (const int64_t position : positions) {
    if (position >= std::ssize(inputs)) break;
    Traced& input = inputs[position];
    if (input.tensor) input.tensor = ops::detach(input.tensor);
    if (input.sequence)
      std::ranges::transform(*input.sequence, input.sequence->begin(), ops::detach);
  }
  return inputs;
}

Results with_defined_gradient(const ::onnx::NodeProto& proto, const OnnxNode& node,
                              std::shared_ptr<const GradientDefinition> definition,
                              Results outputs) {
  NodeGradient rule{std::move(definition), with_resolved_attributes(proto, node),
                    node.model().proto->opset_import()};
  if (std::ranges::any_of(proto.attribute(), &::onnx::AttributeProto::has_g) ||
      std::ranges::any_of(outputs, [](const Traced& output) { return bool{output.sequence}; })) {
    fail("a gradient definition cannot follow a subgraph or a sequence. Unregister '{}'",
         custom_key(proto));
  }
  Values inputs, results;
  for (int i = 0; i < node.input_count(); ++i) {
    if (!node.has_input(i)) continue;
    rule.input_places.push_back(i);
    inputs.push_back(node.input(i));
  }
  std::vector<int> places;
  for (int i = 0; i < std::min<int>(node.output_count(), std::ssize(outputs)); ++i) {
    if (!outputs[i].tensor) continue;
    places.push_back(i);
    results.push_back(outputs[i].tensor);
  }
  // Sizes and indices stay known while tracing.
  if (std::ranges::none_of(results, is_float, &Value::dtype)) return outputs;
  rule.output_places = places;
  results = ops::with_gradient(inputs, results, std::move(rule));
  for (size_t i = 0; i < places.size(); ++i) outputs[places[i]].tensor = results[i];
  return outputs;
}

}  // namespace onnxtrain
