#include "onnx/ort_model.h"

#include <onnx/onnx_pb.h>

#include <map>

#include "onnx/flat_buffer.h"
#include "onnx/walk.h"

namespace onnxtrain {
namespace {

constexpr const char* kUseOriginal = "Use the .onnx file that it was made from";
constexpr char kNewestVersion = '6';

void convert_graph(const ort_format::Graph& graph, ::onnx::GraphProto& proto);

void convert_tensor_type(const ort_format::TensorType& type, ::onnx::TypeProto::Tensor& proto) {
  proto.set_elem_type(type.element());
  if (type.shape() == nullptr) return;
  ::onnx::TensorShapeProto& shape = *proto.mutable_shape();
  for (const ort_format::Axis* axis : each(type.shape()->axes())) {
    auto& dim = *shape.add_dim();
    const ort_format::Extent* extent = axis->extent();
    if (extent == nullptr) continue;
    if (extent->kind() == 1) dim.set_dim_value(extent->size());
    if (extent->kind() == 2) dim.set_dim_param(string_of(extent->name()));
  }
}

void convert_type(const ort_format::Type* type, ::onnx::TypeProto& proto) {
  if (type == nullptr) return;
  if (const auto* tensor = type->kind_as_TensorType()) {
    convert_tensor_type(*tensor, *proto.mutable_tensor_type());
  } else if (const auto* sequence = type->kind_as_SequenceType()) {
    convert_type(sequence->element(), *proto.mutable_sequence_type()->mutable_elem_type());
  } else if (const auto* map = type->kind_as_MapType()) {
    proto.mutable_map_type()->set_key_type(map->key());
    convert_type(map->value(), *proto.mutable_map_type()->mutable_value_type());
  }
}

// All but its `raw_data`.
void describe_tensor(const ort_format::Tensor& tensor, ::onnx::TensorProto& proto) {
  proto.set_name(string_of(tensor.name()));
  proto.set_data_type(tensor.data_type());
  for (const int64_t size : numbers_of(tensor.dims())) proto.add_dims(size);
  for (const auto* item : each(tensor.string_data())) proto.add_string_data(item->str());
}

void convert_tensor(const ort_format::Tensor& tensor, ::onnx::TensorProto& proto) {
  describe_tensor(tensor, proto);
  if (const auto* data = tensor.raw_data()) proto.set_raw_data(data->data(), data->size());
}

// ONNX Runtime keeps nodes in the order of their making, and a subgraph can be sorted only once it
// has the outer names.
void convert_subgraph(const ort_format::Graph& graph, const ort_format::Node& owner,
                      ::onnx::GraphProto& proto) {
  convert_graph(graph, proto);
  for (const auto* tensor : each(graph.initializers()))
    convert_tensor(*tensor, *proto.add_initializer());
  const int own_inputs = proto.input_size();
  for (const auto* name : each(owner.outer_names())) proto.add_input()->set_name(name->str());
  sort_nodes(proto);
  proto.mutable_input()->DeleteSubrange(own_inputs, proto.input_size() - own_inputs);
}

void convert_attribute(const ort_format::Attribute& attribute, const ort_format::Node& owner,
                       ::onnx::AttributeProto& proto) {
  using Proto = ::onnx::AttributeProto;
  proto.set_name(string_of(attribute.name()));
  if (attribute.type() < Proto::FLOAT || attribute.type() > Proto::GRAPHS) {
    fail("the attribute '{}' of node '{}' is of an unsupported type. {}", proto.name(),
         string_of(owner.name()), kUseOriginal);
  }
  proto.set_type(static_cast<Proto::AttributeType>(attribute.type()));
  if (proto.type() == Proto::FLOAT) proto.set_f(attribute.f());
  if (proto.type() == Proto::INT) proto.set_i(attribute.i());
  if (proto.type() == Proto::STRING) proto.set_s(string_of(attribute.s()));
  if (attribute.t() != nullptr) convert_tensor(*attribute.t(), *proto.mutable_t());
  if (attribute.g() != nullptr) convert_subgraph(*attribute.g(), owner, *proto.mutable_g());
  for (const float number : numbers_of(attribute.floats())) proto.add_floats(number);
  for (const int64_t number : numbers_of(attribute.ints())) proto.add_ints(number);
  for (const auto* item : each(attribute.strings())) proto.add_strings(item->str());
  for (const auto* item : each(attribute.tensors())) convert_tensor(*item, *proto.add_tensors());
  for (const auto* item : each(attribute.graphs()))
    convert_subgraph(*item, owner, *proto.add_graphs());
}

void convert_node(const ort_format::Node& node, ::onnx::NodeProto& proto) {
  proto.set_name(string_of(node.name()));
  proto.set_op_type(string_of(node.op_type()));
  proto.set_domain(string_of(node.domain()));
  if (node.doc_string() != nullptr) proto.set_doc_string(node.doc_string()->str());
  if (node.compiled() != 0)
    fail("{} was compiled for an execution provider. {}", describe(proto), kUseOriginal);
  for (const auto* name : each(node.inputs())) proto.add_input(name->str());
  for (const auto* name : each(node.outputs())) proto.add_output(name->str());
  for (const auto* attribute : each(node.attributes()))
    convert_attribute(*attribute, node, *proto.add_attribute());
}

// All but its initializers.
void convert_graph(const ort_format::Graph& graph, ::onnx::GraphProto& proto) {
  if (!each(graph.sparse_initializers()).empty()) fail("sparse initializers are not supported");
  proto.set_name("graph");
  std::map<std::string, const ort_format::Type*> types;
  for (const auto* value : each(graph.values())) types[string_of(value->name())] = value->type();
  const auto declare = [&](const std::string& name, ::onnx::ValueInfoProto& port) {
    port.set_name(name);
    if (types[name] != nullptr) convert_type(types[name], *port.mutable_type());
  };
  for (const auto* name : each(graph.inputs())) declare(name->str(), *proto.add_input());
  for (const auto* name : each(graph.outputs())) declare(name->str(), *proto.add_output());
  for (const auto* node : each(graph.nodes())) convert_node(*node, *proto.add_node());
}

void convert_header(const ort_format::Model& model, ::onnx::ModelProto& proto) {
  proto.set_ir_version(model.ir_version());
  proto.set_producer_name(string_of(model.producer_name()));
  proto.set_producer_version(string_of(model.producer_version()));
  proto.set_domain(string_of(model.domain()));
  proto.set_model_version(model.model_version());
  proto.set_doc_string(string_of(model.doc_string()));
  for (const auto* opset : each(model.opsets())) {
    auto& import = *proto.add_opset_import();
    import.set_domain(string_of(opset->domain()));
    import.set_version(opset->version());
  }
  for (const auto* entry : each(model.metadata())) {
    auto& property = *proto.add_metadata_props();
    property.set_key(string_of(entry->key()));
    property.set_value(string_of(entry->value()));
  }
}

}  // namespace

bool has_identifier(std::span<const std::byte> bytes, std::string_view identifier) {
  const std::string_view start(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  return start.size() >= 8 && start.substr(4, 4) == identifier;
}

SplitModel convert_ort_model(std::span<const std::byte> bytes, const std::string& label) try {
  const Verified<ort_format::ModelFile> file(bytes);
  const std::string version = file->version()->str();
  if (version.size() != 1 || version[0] < '1' || version[0] > kNewestVersion) {
    fail("it has version {} of the .ort format, and this release reads up to {}. {}", version,
         kNewestVersion, kUseOriginal);
  }
  ::onnx::ModelProto proto;
  const ort_format::Graph& graph = *file->model()->graph();
  convert_header(*file->model(), proto);
  convert_graph(graph, *proto.mutable_graph());
  proto.mutable_graph()->set_name(std::string(kOrtGraphName));
  SplitModel split;
  for (const auto* tensor : each(graph.initializers())) {
    describe_tensor(*tensor, *proto.mutable_graph()->add_initializer());
    auto& raw_data = split.raw_data.emplace_back();
    if (tensor->raw_data() != nullptr) raw_data = file.bytes_of(tensor->raw_data());
  }
  split.rest = proto.SerializeAsString();
  return split;
} catch (const Error& error) {
  fail("{} cannot be loaded: {}", label, error.what());
}

}  // namespace onnxtrain
