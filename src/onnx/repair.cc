#include "onnx/repair.h"

#include <onnx/onnx_pb.h>

#include "base/dtype.h"
#include "base/error.h"
#include "onnx/provenance.h"
#include "onnx/tensors.h"
#include "onnx/uses.h"

namespace onnxtrain {
namespace {

// The dynamo exporter merges no tensor with more elements.
constexpr int64_t kLargestMerged = 1024;

class Repair {
 public:
  explicit Repair(Model& model)
      : model_(model), graph_(*model.proto->mutable_graph()), provenance_(model) {}

  std::map<std::string, std::string> run() {
    if (provenance_.from_legacy_exporter()) replace_identities();
    if (provenance_.from_dynamo()) {
      split_by_module();
      restore_biases();
    }
    return reasons_;
  }

 private:
  bool is_float_initializer(const std::string& name) const {
    const auto found = model_.initializers.find(name);
    return found != model_.initializers.end() && is_float(found->second.dtype());
  }

  void add(const std::string& name, const Tensor& tensor, std::string reason) {
    model_.initializers[name] = tensor;
    reasons_[name] = std::move(reason);
    ::onnx::TensorProto& proto = *graph_.add_initializer();
    proto.set_name(name);
    proto.set_data_type(onnx_number(tensor.dtype()));
    proto.mutable_dims()->Add(tensor.shape().begin(), tensor.shape().end());
  }

  void add_copy(const std::string& name, const std::string& source) {
    add(name, model_.initializers.at(source),
        text("split from '{}', which the exporter merged it with", source));
    // Before IR version 4, each initializer is an input too.
    const auto listed = std::ranges::find(graph_.input(), source, &::onnx::ValueInfoProto::name);
    if (model_.proto->ir_version() < 4 && listed != graph_.input().end()) {
      ::onnx::ValueInfoProto input = *listed;
      input.set_name(name);
      *graph_.add_input() = std::move(input);
    }
  }

  // The legacy exporter writes each duplicate as an Identity of the first, under its own name and
  // outside any module.
  void replace_identities() {
    google::protobuf::RepeatedPtrField<::onnx::NodeProto> kept;
    for (::onnx::NodeProto& node : *graph_.mutable_node()) {
      if (node.op_type() == "Identity" && node.input_size() == 1 && node.output_size() == 1 &&
          !node.name().starts_with('/') && is_float_initializer(node.input(0))) {
        add_copy(node.output(0), node.input(0));
      } else {
        kept.Add(std::move(node));
      }
    }
    graph_.mutable_node()->Swap(&kept);
  }

  // The dynamo exporter rewires the readers, but each reader's metadata still tells what it read.
  void split_by_module() {
    auto uses = find_uses(model_);
    std::map<std::string, std::string> source_of;
    for (int i = 0, count = graph_.initializer_size(); i < count; ++i) {
      const std::string name = graph_.initializer(i).name();
      const Names folded = provenance_.folded_from(name);
      if (!is_float_initializer(name) || model_.initializers.at(name).size() > kLargestMerged)
        continue;
      if (!provenance_.is_parameter(name) && (folded.empty() || uses[name].size() < 2)) continue;
      for (const Use& use : uses[name]) {
        const std::string meant = name_meant(name, use, uses[name].front());
        if (meant == name || std::ranges::count(folded, meant) > 0) continue;
        // A folded tensor is not the parameter itself, which may be in the file too.
        const std::string copy = folded.empty() ? meant : text("{}@{}", name, meant);
        if (!model_.initializers.contains(copy)) add_copy(copy, source_of[copy] = name);
        if (source_of[copy] == name) use.node->set_input(use.input, copy);
      }
    }
  }

  // A reader that names no parameter gets a tensor of its own if it is in another module than the
  // first reader. Equal values in different modules are no tie: layers often start equal.
  std::string name_meant(const std::string& name, const Use& use, const Use& first) const {
    if (std::string recorded = provenance_.parameter_at(*use.node, use.input); !recorded.empty())
      return recorded;
    const std::string module = provenance_.module_of(*use.node);
    return module == provenance_.module_of(*first.node) ? name : text("{}@{}", name, module);
  }

  void restore_biases() {
    for (::onnx::NodeProto& node : *graph_.mutable_node()) {
      if (node.input_size() != 2 || !is_float_initializer(node.input(1))) continue;
      const std::string bias = provenance_.parameter_at(node, 2);
      const Tensor& weights = model_.initializers.at(node.input(1));
      const int64_t outputs = bias.empty() ? 0 : output_channels(node, weights.shape());
      if (outputs <= 0 || (model_.initializers.contains(bias) && !reasons_.contains(bias)))
        continue;
      if (!reasons_.contains(bias)) {
        add(bias, Tensor::zeros(weights.dtype(), {outputs}),
            "restored: the exporter deleted it for being zero, as optimize=False would not");
      }
      node.add_input(bias);
    }
  }

  // Zero for an op that takes no bias.
  static int64_t output_channels(const ::onnx::NodeProto& node, const Shape& weights) {
    const auto attribute = [&](const char* name, int64_t fallback) {
      const auto found = std::ranges::find(node.attribute(), name, &::onnx::AttributeProto::name);
      return found == node.attribute().end() ? fallback : found->i();
    };
    if (weights.size() < 2) return 0;
    if (node.op_type() == "Gemm") return weights[attribute("transB", 0) != 0 ? 0 : 1];
    if (node.op_type() == "ConvTranspose") return weights[1] * attribute("group", 1);
    return node.op_type() == "Conv" ? weights[0] : 0;
  }

  Model& model_;
  ::onnx::GraphProto& graph_;
  const Provenance provenance_;
  std::map<std::string, std::string> reasons_;
};

}  // namespace

std::map<std::string, std::string> repair_initializers(Model& model) { return Repair(model).run(); }

}  // namespace onnxtrain
