#include "onnx/restore.h"

#include <onnx/onnx_pb.h>

#include "base/dtype.h"
#include "base/error.h"
#include "onnx/contents.h"
#include "onnx/initializers.h"
#include "onnx/provenance.h"
#include "onnx/tensors.h"
#include "onnx/uses.h"
#include "onnx/walk.h"

namespace onnxtrain {
namespace {

// The dynamo exporter merges no tensor with more elements.
constexpr int64_t kLargestMerged = 1024;

// Zero for an op that takes no bias.
int64_t output_channels(const ::onnx::NodeProto& node, const Shape& weights) {
  if (weights.size() < 2) return 0;
  if (node.op_type() == "Gemm") return weights[int_attribute(node, "transB", 0) != 0 ? 0 : 1];
  if (node.op_type() == "ConvTranspose") return weights[1] * int_attribute(node, "group", 1);
  return node.op_type() == "Conv" ? weights[0] : 0;
}

class Restorer {
 public:
  explicit Restorer(Model& model)
      : model_(model), graph_(*model.proto->mutable_graph()), provenance_(model) {}

  std::map<std::string, Restored> run(const Repairs& repairs) {
    if (provenance_.from_dynamo()) {
      if (repairs.has(Repair::kSplit)) split_by_call();
      if (repairs.has(Repair::kBiases)) restore_biases();
      return restored_;
    }
    if (!model_.written_by_pytorch() && repairs.has(Repair::kConstantNodes)) lift_constant_nodes();
    if (repairs.has(Repair::kSplit)) {
      if (provenance_.from_legacy_exporter()) replace_identities();
      split_by_layer();
    }
    return restored_;
  }

 private:
  bool is_float_initializer(const std::string& name) const {
    const auto found = model_.initializers.find(name);
    return found != model_.initializers.end() && is_float(found->second.dtype());
  }

  Names float_initializers() const {
    Names names;
    for (const ::onnx::TensorProto& proto : graph_.initializer()) {
      if (is_float_initializer(proto.name())) names.push_back(proto.name());
    }
    return names;
  }

  void add(const std::string& name, const Tensor& tensor, Restored restored) {
    add_initializer(model_, name, tensor);
    restored_[name] = std::move(restored);
  }

  void add_copy(const std::string& name, const std::string& source, Restored restored = {}) {
    restored.reason = text("split from '{}', which the exporter merged it with {}", source,
                           switch_for(Repair::kSplit));
    source_of_[name] = source;
    add(name, model_.initializers.at(source), std::move(restored));
  }

  // Leaves the use as it is if the name is taken by something else.
  void give_copy(const Use& use, const std::string& copy, Restored restored) {
    const std::string source = use.node->input(use.input);
    if (!model_.initializers.contains(copy)) add_copy(copy, source, std::move(restored));
    if (source_of_[copy] == source) use.node->set_input(use.input, copy);
  }

  // The legacy exporter writes each duplicate as an Identity of the first, under its own name and
  // outside any module.
  void replace_identities() {
    erase_nodes(graph_, [this](const ::onnx::NodeProto& node) {
      const bool duplicates = node.op_type() == "Identity" && node.input_size() == 1 &&
                              node.output_size() == 1 && !node.name().starts_with('/') &&
                              is_float_initializer(node.input(0));
      if (duplicates) add_copy(node.output(0), node.input(0));
      return duplicates;
    });
  }

  // Simplifiers and other exporters merge with no trace, but a tensor of all ones or zeros that
  // different layers read is no tie.
  void split_by_layer() {
    const Links links(model_);
    for (const std::string& name : float_initializers()) {
      if (links.uses(name).size() < 2 || !is_uniform(model_.initializers.at(name))) continue;
      Names readers;
      for (const Use& use : links.uses(name)) {
        if (!use.is_layer_weight() && !links.is_bias(use)) continue;
        const bool scoped = provenance_.from_legacy_exporter() && use.node->name().starts_with('/');
        const std::string reader = member_of(
            scoped ? provenance_.module_of(*use.node) : layer_of(use, links), member_read_by(use));
        const auto same = [&](const std::string& earlier) {
          return scoped ? repeats(reader, earlier) : reader == earlier;
        };
        if (std::ranges::none_of(readers, same)) readers.push_back(reader);
        const std::string& meant = *std::ranges::find_if(readers, same);
        if (meant != readers[0])
          give_copy(use, text("{}@{}", name, meant), {.stands_for = scoped ? meant : ""});
      }
    }
  }

  // Without scopes, the nodes that read one matrix or kernel are one layer.
  std::string layer_of(const Use& use, const Links& links) const {
    const ::onnx::NodeProto& node =
        links.is_bias(use) ? *links.maker(use.node->input(1 - use.input)) : *use.node;
    const bool has_own_weight = node.input_size() > 1 && is_float_initializer(node.input(1)) &&
                                !is_uniform(model_.initializers.at(node.input(1)));
    return has_own_weight ? node.input(1)
                          : join(Names(node.output().begin(), node.output().end()), ",");
  }

  static const char* member_read_by(const Use& use) {
    if (use.is("BatchNormalization", 3)) return "running_mean";
    if (use.is("BatchNormalization", 4)) return "running_var";
    return use.input == 2 || use.node->op_type() == "Add" ? "bias" : "weight";
  }

  // The dynamo exporter rewires the readers, but each reader's metadata still tells what it read.
  void split_by_call() {
    const Links links(model_);
    for (const std::string& name : float_initializers()) {
      if (model_.initializers.at(name).size() > kLargestMerged) continue;
      for (const Use& use : links.uses(name)) split_off(use, links.uses(name).front());
    }
  }

  void split_off(const Use& use, const Use& first) {
    const std::string name = use.node->input(use.input);
    const Names folded = provenance_.folded_from(name);
    const Call call(*use.node);
    const std::string argument = call.argument_for(*use.node, use.input);
    if (const std::string meant = provenance_.state_named(argument); !meant.empty()) {
      if (meant == name || std::ranges::count(folded, meant) > 0) return;
      // A folded tensor is not the parameter itself, which may be in the file too.
      give_copy(use, folded.empty() ? meant : text("{}@{}", name, meant),
                {.stands_for = meant, .is_constant = !provenance_.is_parameter(meant)});
      return;
    }
    if (!provenance_.is_parameter(name) && folded.empty()) return;
    const bool is_literal = !argument.empty() && !argument.starts_with('%');
    if (is_literal || (call.function == "group_norm" && use.node->op_type().starts_with("Inst"))) {
      give_copy(use, text("{}@constant", name), {.is_constant = true});
    } else if (const std::string module = provenance_.module_of(*use.node);
               module != provenance_.module_of(*first.node) && !call_reads(call, name, folded)) {
      // Equal values in different modules are no tie: layers often start equal.
      give_copy(use, text("{}@{}", name, module), {});
    }
  }

  bool call_reads(const Call& call, const std::string& name, const Names& folded) const {
    return std::ranges::any_of(call.arguments, [&](const std::string& argument) {
      const std::string state = provenance_.state_named(argument);
      return state == name || std::ranges::count(folded, state) > 0;
    });
  }

  // A layer that absorbed a BatchNorm carries the BatchNorm's call, and stands in for its bias.
  std::string deleted_bias(const ::onnx::NodeProto& node) const {
    if (!Call(node).is_batch_norm()) return provenance_.state_at(node, 2);
    const std::string& kernel = node.input(1);
    return kernel.ends_with("weight") ? kernel.substr(0, kernel.rfind("weight")) + "bias"
                                      : kernel + ".bias";
  }

  void restore_biases() {
    for (::onnx::NodeProto& node : *graph_.mutable_node()) {
      if (node.input_size() != 2 || !is_float_initializer(node.input(1))) continue;
      const Tensor& weights = model_.initializers.at(node.input(1));
      const int64_t outputs = output_channels(node, weights.shape());
      const std::string bias = outputs > 0 ? deleted_bias(node) : "";
      if (bias.empty()) continue;
      if (!model_.initializers.contains(bias)) {
        add(bias, Tensor::zeros(weights.dtype(), {outputs}),
            {text("restored: the exporter deleted it for being zero {}",
                  switch_for(Repair::kBiases))});
      }
      const Tensor& values = model_.initializers.at(bias);
      if (values.shape() == Shape{outputs} && is_uniform(values) && values.item() == 0)
        node.add_input(bias);
    }
  }

  // Only in a file with no float initializer: elsewhere a Constant node means what it says.
  void lift_constant_nodes() {
    if (!float_initializers().empty()) return;
    const Links links(model_);
    std::set<std::string> lifted;
    for (const ::onnx::NodeProto& node : graph_.node()) {
      if (node.op_type() != "Constant" || node.attribute_size() != 1 || node.output_size() != 1)
        continue;
      const ::onnx::TensorProto& value = node.attribute(0).t();
      const auto is_weight = [&](const Use& use) {
        return use.is_layer_weight() || links.is_bias(use) ||
               (use.is("Gather", 0) && value.dims_size() == 2);
      };
      if (!is_float(dtype_from_onnx(value.data_type()).value_or(DType::kBool)) ||
          std::ranges::none_of(links.uses(node.output(0)), is_weight))
        continue;
      add(*lifted.insert(node.output(0)).first, read_tensor(value),
          {text("a layer's weight, from a Constant node {}", switch_for(Repair::kConstantNodes))});
    }
    erase_nodes(graph_, [&](const ::onnx::NodeProto& node) {
      return node.output_size() == 1 && lifted.contains(node.output(0));
    });
  }

  Model& model_;
  ::onnx::GraphProto& graph_;
  const Provenance provenance_;
  std::map<std::string, Restored> restored_;
  std::map<std::string, std::string> source_of_;  // For each copy.
};

}  // namespace

std::map<std::string, Restored> restore_initializers(Model& model, const Repairs& repairs) {
  return Restorer(model).run(repairs);
}

}  // namespace onnxtrain
