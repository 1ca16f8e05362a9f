#include "onnx/write.h"

#include <onnx/onnx_pb.h>

#include <cmath>
#include <unordered_set>

#include "base/error.h"
#include "base/file.h"
#include "base/shape.h"
#include "onnx/tensors.h"
#include "onnx/walk.h"

namespace onnxtrain {
namespace {

// Protobuf cannot parse 2 GiB. Past this, weights go to a file beside the model.
constexpr size_t kMostInlineBytes = size_t{1900} << 20;
constexpr size_t kLeastExternalBytes = 1024;
// So that runtimes can map the tensors.
constexpr int64_t kExternalAlignment = 4096;

// Weights train in float32, and may outgrow float16.
Tensor narrowed(const Tensor& values, const ::onnx::TensorProto& tensor) {
  Tensor data = values.to(require_dtype(tensor.data_type()));
  if (data.dtype() != DType::kFloat16 || values.dtype() != DType::kFloat32) return data;
  constexpr float kFirstOverflow = 65520;
  for (const float value : values.values<const float>()) {
    if (std::isfinite(value) && std::abs(value) >= kFirstOverflow) {
      fail(
          "'{}' has grown to {}, which the model's float16 cannot hold. Lower the learning rate, "
          "or train a float32 export",
          tensor.name(), value);
    }
  }
  return data;
}

// For a type that no Tensor holds, whose data stays in the proto.
Tensor take_bytes(::onnx::TensorProto& tensor) {
  const std::shared_ptr<const std::string> bytes(tensor.release_raw_data());
  return Tensor::view(DType::kUInt8, {std::ssize(*bytes)}, bytes->data(), {}, bytes);
}

void add_field(::onnx::TensorProto& tensor, const char* key, const std::string& value) {
  auto* field = tensor.add_external_data();
  field->set_key(key);
  field->set_value(value);
}

size_t filled_size(const ::onnx::ModelProto& proto) {
  size_t total = proto.ByteSizeLong();
  for (const ::onnx::TensorProto& tensor : proto.graph().initializer()) {
    const std::optional<DType> dtype = dtype_from_onnx(tensor.data_type());
    if (dtype) total += element_count(tensor.dims()) * size_of(*dtype);
  }
  return total;
}

void write_filled(::onnx::ModelProto proto, const Model& model, const TensorMap& replaced,
                  const std::filesystem::path& path) {
  AtomicFile file(path);
  std::optional<AtomicFile> data_file;
  if (filled_size(proto) > kMostInlineBytes) data_file.emplace(path.string() + ".data");

  int64_t offset = 0;
  for (::onnx::TensorProto& tensor : *proto.mutable_graph()->mutable_initializer()) {
    const TensorMap& source = replaced.contains(tensor.name()) ? replaced : model.initializers;
    const bool is_hollow = source.contains(tensor.name());
    if (!is_hollow && (!data_file || !tensor.has_raw_data())) continue;
    const Tensor data = is_hollow ? narrowed(source.at(tensor.name()), tensor) : take_bytes(tensor);
    if (!data_file || data.byte_size() < kLeastExternalBytes) {
      tensor.set_raw_data(data.data(), data.byte_size());
      continue;
    }
    const auto size = static_cast<int64_t>(data.byte_size());
    tensor.set_data_location(::onnx::TensorProto::EXTERNAL);
    add_field(tensor, "location", path.filename().string() + ".data");
    add_field(tensor, "offset", std::to_string(offset));
    add_field(tensor, "length", std::to_string(size));
    data_file->write(data.bytes());
    data_file->write(std::string(round_up(size, kExternalAlignment) - size, '\0'));
    offset += round_up(size, kExternalAlignment);
  }
  file.write(proto.SerializeAsString());
  if (data_file) data_file->commit();
  file.commit();
}

}  // namespace

void to_inference_form(::onnx::ModelProto& model) {
  std::unordered_set<std::string> read;
  for (const auto& output : model.graph().output()) read.insert(output.name());
  visit_all_nodes(model, [&](const ::onnx::NodeProto& node) {
    read.insert(node.input().begin(), node.input().end());
  });
  read.erase("");

  visit_all_nodes(model, [&](::onnx::NodeProto& node) {
    const std::string op = qualified_op(node);
    if (op == "Dropout" && node.input_size() == 3) node.mutable_input()->RemoveLast();
    if (op != "BatchNormalization") return;
    while (node.output_size() > 1 && !read.contains(node.output(node.output_size() - 1))) {
      node.mutable_output()->RemoveLast();
    }
    for (::onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.name() == "training_mode" && node.output_size() == 1) attribute.set_i(0);
    }
  });
}

void write_model(const Model& model, const TensorMap& replaced, const std::filesystem::path& path) {
  ::onnx::ModelProto proto = *model.proto;
  to_inference_form(proto);
  write_filled(std::move(proto), model, replaced, path);
}

void write_unchanged(const Model& model, const std::filesystem::path& path) {
  write_filled(*model.proto, model, {}, path);
}

std::string serialize(const Model& model) {
  if (filled_size(*model.proto) > kMostInlineBytes) {
    fail(
        "the constants of {} do not fit the 2 GB of a serialized model. Make the large ones inputs "
        "or frozen parameters",
        model.label);
  }
  ::onnx::ModelProto proto = *model.proto;
  for (::onnx::TensorProto& tensor : *proto.mutable_graph()->mutable_initializer()) {
    const auto found = model.initializers.find(tensor.name());
    if (found != model.initializers.end())
      tensor.set_raw_data(found->second.data(), found->second.byte_size());
  }
  return proto.SerializeAsString();
}

}  // namespace onnxtrain
