#include "onnx/unmerge.h"

#include <onnx/onnx_pb.h>

#include "base/dtype.h"
#include "base/error.h"
#include "onnx/provenance.h"
#include "onnx/tensors.h"
#include "onnx/uses.h"

namespace onnxtrain {
namespace {

class Unmerger {
 public:
  explicit Unmerger(Model& model) : model_(model), graph_(*model.proto->mutable_graph()), provenance_(model) {}

  std::map<std::string, std::string> run() {
    if (provenance_.from_legacy_exporter()) replace_identities();
    if (provenance_.from_dynamo()) split_by_module();
    return sources_;
  }

 private:
  bool is_float_initializer(const std::string& name) const {
    const auto found = model_.initializers.find(name);
    return found != model_.initializers.end() && is_float(found->second.dtype());
  }

  void add_copy(const std::string& name, const std::string& source) {
    const Tensor& tensor = model_.initializers[name] = model_.initializers.at(source);
    ::onnx::TensorProto& proto = *graph_.add_initializer();
    proto.set_name(name);
    proto.set_data_type(onnx_number(tensor.dtype()));
    proto.mutable_dims()->Add(tensor.shape().begin(), tensor.shape().end());
    sources_[name] = source;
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
    for (int i = 0, count = graph_.initializer_size(); i < count; ++i) {
      const std::string name = graph_.initializer(i).name();
      if (!is_float_initializer(name)) continue;
      const Names folded = provenance_.folded_from(name);
      const std::string own = folded.size() == 1 ? folded[0] : name;
      for (const Use& use : uses[name]) {
        std::string meant = provenance_.parameter_at(*use.node, use.input);
        if (meant.empty()) meant = unnamed_reading(name, use, uses[name].front());
        if (meant.empty() || meant == own || (uses[name].size() == 1 && !provenance_.is_parameter(name))) continue;
        if (!model_.initializers.contains(meant)) add_copy(meant, name);
        if (sources_.contains(meant) && sources_[meant] == name) use.node->set_input(use.input, meant);
      }
    }
  }

  // A reader that names no parameter gets a tensor of its own if it is in another module than the
  // first reader. Equal values in different modules are no tie: layers often start equal.
  std::string unnamed_reading(const std::string& name, const Use& use, const Use& first) const {
    const bool trains = provenance_.is_parameter(name) || !provenance_.folded_from(name).empty();
    const std::string module = provenance_.module_of(*use.node);
    const bool mergeable = model_.initializers.at(name).size() <= kLargestMerged;
    if (!trains || !mergeable || module == provenance_.module_of(*first.node)) return "";
    return text("{}@{}", name, module);
  }

  static constexpr int64_t kLargestMerged = 1024;

  Model& model_;
  ::onnx::GraphProto& graph_;
  const Provenance provenance_;
  std::map<std::string, std::string> sources_;
};

}  // namespace

std::map<std::string, std::string> unmerge_initializers(Model& model) { return Unmerger(model).run(); }

}  // namespace onnxtrain
