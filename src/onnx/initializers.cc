#include "onnx/initializers.h"

#include <onnx/onnx_pb.h>

#include "onnx/tensors.h"
#include "onnx/walk.h"

namespace onnxtrain {
namespace {

// Returns the names that the remaining nodes and the outputs read.
std::set<std::string> remove_unread_nodes(::onnx::GraphProto& graph,
                                          const std::set<std::string>& names) {
  std::set<std::string> read;
  for (const auto& output : graph.output()) read.insert(output.name());
  const auto is_unread = [&](const ::onnx::NodeProto& node) {
    return node.output_size() == 1 && names.contains(node.output(0)) &&
           !read.contains(node.output(0));
  };
  for (auto node = graph.mutable_node()->rbegin(); node != graph.mutable_node()->rend(); ++node) {
    if (is_unread(*node)) continue;
    read.insert(node->input().begin(), node->input().end());
    for (::onnx::AttributeProto& attribute : *node->mutable_attribute()) {
      if (attribute.has_g()) read.merge(remove_unread_nodes(*attribute.mutable_g(), names));
    }
  }
  erase_nodes(graph, is_unread);
  return read;
}

}  // namespace

void add_initializer(Model& model, const std::string& name, const Tensor& tensor) {
  ::onnx::GraphProto& graph = *model.proto->mutable_graph();
  model.initializers[name] = tensor;
  ::onnx::TensorProto& proto = *graph.add_initializer();
  proto.set_name(name);
  proto.set_data_type(onnx_number(tensor.dtype()));
  proto.mutable_dims()->Add(tensor.shape().begin(), tensor.shape().end());
  if (model.proto->ir_version() >= 4) return;
  // Before IR version 4, each initializer is an input too.
  ::onnx::ValueInfoProto& input = *graph.add_input();
  input.set_name(name);
  auto& type = *input.mutable_type()->mutable_tensor_type();
  type.set_elem_type(proto.data_type());
  auto& shape = *type.mutable_shape();
  for (const int64_t size : tensor.shape()) shape.add_dim()->set_dim_value(size);
}

void remove_unread(Model& model, const std::set<std::string>& names) {
  ::onnx::GraphProto& graph = *model.proto->mutable_graph();
  const std::set<std::string> read = remove_unread_nodes(graph, names);
  const auto erase_unread = [&](auto& list) {
    const auto is_unread = [&](const auto& item) {
      return names.contains(item.name()) && !read.contains(item.name());
    };
    list.erase(std::remove_if(list.begin(), list.end(), is_unread), list.end());
  };
  erase_unread(*graph.mutable_initializer());
  erase_unread(*graph.mutable_input());
  erase_unread(*graph.mutable_value_info());
}

TensorMap initializer_data(const Model& model) {
  TensorMap data = model.initializers;
  for (const ::onnx::TensorProto& proto : model.proto->graph().initializer()) {
    if (dtype_from_onnx(proto.data_type()) || data.contains(proto.name())) continue;
    const auto bytes =
        proto.has_raw_data()
            ? std::as_bytes(std::span(proto.raw_data()))
            : std::as_bytes(std::span(proto.int32_data().data(), proto.int32_data_size()));
    data[proto.name()] = Tensor::view(DType::kUInt8, {std::ssize(bytes)}, bytes.data());
  }
  return data;
}

}  // namespace onnxtrain
