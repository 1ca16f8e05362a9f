#include "onnx/scope.h"

#include "base/dtype.h"
#include "base/error.h"
#include "base/random.h"
#include "ir/constants.h"
#include "onnx/amendments.h"
#include "onnx/codes.h"
#include "onnx/custom_nodes.h"
#include "onnx/narrow_types.h"
#include "onnx/schemas.h"
#include "onnx/tensors.h"
#include "onnx/walk.h"

namespace onnxtrain {
namespace {

// Subgraphs and calls nest on the stack. Real models go a few deep.
constexpr int kMostNesting = 100;

Opsets with_imports(Opsets opsets, const auto& imports) {
  for (const auto& import : imports) {
    opsets[import.domain() == "ai.onnx" ? "" : import.domain()] =
        static_cast<int>(import.version());
  }
  return opsets;
}

// The library's schemas cannot vouch for a newer opset, so an attribute that they lack must be
// one that the rule understood.
void check_newer_attributes(const ::onnx::NodeProto& proto, const OnnxNode& node) {
  if (!is_newer_than_schemas(proto, node.opset())) return;
  const ::onnx::OpSchema* schema = find_schema(proto.op_type(), proto.domain());
  for (const ::onnx::AttributeProto& attribute : proto.attribute()) {
    const bool known = schema != nullptr && schema->attributes().contains(attribute.name());
    if (!known && !node.has_looked_for(attribute.name())) {
      fail("its attribute '{}' is not supported. Export the model without it, or at an older opset",
           attribute.name());
    }
  }
}

// Most ops give the type that they take, and their rules need not say so. Run as written,
// each result is rounded to it.
void inherit_narrow_type(const ::onnx::NodeProto& proto, const OnnxNode& node, Results& outputs) {
  const int source = proto.op_type() == "Where" ? 1 : 0;
  if (!node.has_input(source) || node.traced(source).narrow_type == 0) return;
  if (proto.op_type().starts_with("Cast") || proto.op_type().ends_with("uantizeLinear")) return;
  for (Traced& output : outputs) {
    if (output.tensor && output.narrow_type == 0 &&
        output.tensor.dtype() == node.input(source).dtype()) {
      output.narrow_type = node.traced(source).narrow_type;
      const bool half = is_half(dtype_from_onnx(output.narrow_type).value_or(DType::kBool));
      if (half && node.tracing().mode == Tracing::Mode::kAsWritten)
        output = convert(output.tensor, output.narrow_type);
    }
  }
}

::onnx::TypeProto type_of(const Traced& traced) {
  ::onnx::TypeProto type;
  if (traced.sequence) type.mutable_sequence_type();
  if (!traced.tensor) return type;
  type.mutable_tensor_type()->set_elem_type(onnx_number(traced.tensor.dtype()));
  auto* shape = type.mutable_tensor_type()->mutable_shape();
  for (const Dim size : traced.tensor.shape()) {
    auto* axis = shape->add_dim();
    if (size.is_constant()) axis->set_dim_value(size.hint());
  }
  return type;
}

// The body that ONNX itself defines for an op, with the op's default attributes.
::onnx::FunctionProto standard_body(const ::onnx::NodeProto& proto, const OnnxNode& node) {
  const ::onnx::OpSchema* schema = find_schema(proto.op_type(), proto.domain(), node.opset());
  ::onnx::FunctionProto body;
  if (schema != nullptr && schema->HasContextDependentFunction()) {
    const ::onnx::NodeProto resolved = with_resolved_attributes(proto, node);
    std::vector<::onnx::TypeProto> types;
    for (int i = 0; i < node.input_count(); ++i)
      types.push_back(type_of(node.has_input(i) ? node.traced(i) : Traced()));
    if (!schema->BuildContextDependentFunction(
            ::onnx::FunctionBodyBuildContextImpl(resolved, types), body)) {
      fail("its attributes do not fit its inputs");
    }
  } else if (schema != nullptr && schema->HasFunction()) {
    body = *schema->GetFunction();
  } else {
    fail("the op {} is not supported", qualified_op(proto));
  }
  for (const auto& [name, attribute] : schema->attributes()) {
    if (attribute.default_value.has_type()) *body.add_attribute_proto() = attribute.default_value;
  }
  return body;
}

}  // namespace

Opsets opsets_of(const ::onnx::ModelProto& model) { return with_imports({}, model.opset_import()); }

Opsets opsets_of(const ::onnx::FunctionProto& function, Opsets inherited) {
  return with_imports(std::move(inherited), function.opset_import());
}

int opset_for(const ::onnx::NodeProto& node, const Opsets& opsets) {
  const auto found = opsets.find(node.domain() == "ai.onnx" ? "" : node.domain());
  return found == opsets.end() ? 1 : found->second;
}

bool is_newer_than_schemas(const ::onnx::NodeProto& node, int opset) {
  // ONNX added Attention 25, with its windows, after it had released that opset.
  if (qualified_op(node) == "Attention" && opset >= 25) return true;
  if (node.domain() == "com.microsoft") return true;
  const auto& versions = ::onnx::OpSchemaRegistry::DomainToVersionRange::Instance().Map();
  return qualified_op(node) == node.op_type() && opset > versions.at("").second;
}

const ::onnx::FunctionProto* local_function(const Model& model, const ::onnx::NodeProto& node) {
  for (const ::onnx::FunctionProto& function : model.proto->functions()) {
    if (function.name() == node.op_type() && function.domain() == node.domain() &&
        function.overload() == node.overload()) {
      return &function;
    }
  }
  return nullptr;
}

Scope::Scope(const Model& traced_model, Tracing& state)
    : model(traced_model), tracing(state), opsets(opsets_of(*model.proto)) {}

Scope::Scope(Scope& outer)
    : model(outer.model),
      tracing(outer.tracing),
      opsets(outer.opsets),
      outer_(&outer),
      depth_(outer.depth_ + 1) {
  if (depth_ > kMostNesting) fail("subgraphs and functions nest more than {} deep", kMostNesting);
}

Traced Scope::look_up(const std::string& name) {
  if (name.empty()) return {};
  if (const auto found = names_.find(name); found != names_.end()) return found->second;
  if (outer_ != nullptr && function_ == nullptr) return outer_->look_up(name);
  if (outer_ != nullptr) fail("'{}' is not defined in its function", name);
  if (const auto found = model.initializers.find(name); found != model.initializers.end()) {
    return names_[name] = constant_from(tracing.graph, found->second);
  }
  // Those of a type that no Tensor holds stay in the proto.
  const auto& protos = model.proto->graph().initializer();
  const auto proto = std::ranges::find(protos, name, &::onnx::TensorProto::name);
  if (proto == protos.end() || dtype_from_onnx(proto->data_type()))
    fail("'{}' is not computed. Its node does not support that output", name);
  return names_[name] = narrow_initializer(tracing.graph, model, *proto);
}

void Scope::lower(const ::onnx::NodeProto& node) {
  // What happens inside a function is reported at the node that calls it.
  const Origin origin =
      function_ != nullptr ? tracing.graph.origin : std::make_shared<std::string>(describe(node));
  try {
    Results inputs;
    for (const std::string& name : node.input()) inputs.push_back(look_up(name));
    tracing.graph.origin = origin;
    const auto plainly = [&](Results given) { return apply_as_registered(node, std::move(given)); };
    Results outputs = tracing.amendments == nullptr || function_ != nullptr
                          ? plainly(std::move(inputs))
                          : tracing.amendments->lower(node, std::move(inputs), tracing, plainly);
    for (int i = 0; i < std::min<int>(node.output_size(), std::ssize(outputs)); ++i) {
      if (!node.output(i).empty()) define(node.output(i), std::move(outputs[i]));
    }
  } catch (const Error& error) {
    if (function_ != nullptr) throw;
    fail("{}: {}", *origin, error.what());
  }
}

Results Scope::apply_as_registered(const ::onnx::NodeProto& proto, Results inputs) {
  const Customization custom = is_in_standard_body() ? Customization() : customization_of(proto);
  inputs = with_held_scales(std::move(inputs));
  const OnnxNode node(proto, *this, with_stopped_edges(std::move(inputs), custom.stopped_inputs));
  Results outputs = apply(proto, node, custom.op);
  if (!custom.gradient) return outputs;
  return with_defined_gradient(proto, node, custom.gradient, std::move(outputs));
}

// A gradient that is registered for one op must not change those that ONNX defines through it.
bool Scope::is_in_standard_body() const {
  if (function_ == nullptr) return outer_ != nullptr && outer_->is_in_standard_body();
  return std::ranges::none_of(model.proto->functions(),
                              [&](const auto& function) { return &function == function_; });
}

Results Scope::apply(const ::onnx::NodeProto& proto, const OnnxNode& node,
                     const std::shared_ptr<const CustomOp>& custom) {
  if (const ::onnx::FunctionProto* function = local_function(model, proto))
    return call(*function, node);
  const auto rule = lowering_rules().find(qualified_op(proto));
  Results outputs = rule != lowering_rules().end() ? lower_with_stand_ins(rule->second, node)
                    : custom                       ? lower_custom_op(proto, node, custom)
                                                   : call(standard_body(proto, node), node);
  check_newer_attributes(proto, node);
  inherit_narrow_type(proto, node, outputs);
  return outputs;
}

Results Scope::call(const ::onnx::FunctionProto& function, const OnnxNode& caller) {
  Scope body(*this);
  body.opsets = opsets_of(function, opsets);
  body.function_ = &function;
  body.caller_ = &caller;
  for (int i = 0; i < function.input_size(); ++i) {
    body.define(function.input(i), caller.has_input(i) ? caller.traced(i) : Traced());
  }
  for (const ::onnx::NodeProto& node : function.node()) body.lower(node);
  Results outputs;
  for (int i = 0; i < function.output_size(); ++i) {
    outputs.push_back(caller.wants_output(i) ? body.look_up(function.output(i)) : Traced());
  }
  return outputs;
}

Results Scope::call(const ::onnx::GraphProto& subgraph, const Results& arguments) {
  if (subgraph.input_size() != std::ssize(arguments)) {
    fail("its subgraph takes {} inputs, but is given {}", subgraph.input_size(), arguments.size());
  }
  Scope body(*this);
  for (const auto& initializer : subgraph.initializer()) {
    body.define(initializer.name(), constant_from(tracing.graph, initializer));
  }
  for (int i = 0; i < subgraph.input_size(); ++i)
    body.define(subgraph.input(i).name(), arguments[i]);
  const Origin origin = tracing.graph.origin;
  for (const ::onnx::NodeProto& node : subgraph.node()) body.lower(node);
  tracing.graph.origin = origin;
  Results outputs;
  for (const auto& output : subgraph.output()) outputs.push_back(body.look_up(output.name()));
  return outputs;
}

const ::onnx::AttributeProto* Scope::resolve(const std::string& reference) const {
  if (function_ == nullptr) return outer_ == nullptr ? nullptr : outer_->resolve(reference);
  if (const ::onnx::AttributeProto* given = caller_->find(reference)) return given;
  const auto& defaults = function_->attribute_proto();
  const auto found = std::ranges::find(defaults, reference, &::onnx::AttributeProto::name);
  return found == defaults.end() ? nullptr : &*found;
}

int64_t Scope::next_stream(const std::string& name) {
  if (outer_ != nullptr) return outer_->next_stream(name);
  uint64_t stream = stream_uses_[name]++;
  for (const char letter : name) stream = derive_key(stream, static_cast<unsigned char>(letter));
  return static_cast<int64_t>(stream);
}

}  // namespace onnxtrain
