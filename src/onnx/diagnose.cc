#include "onnx/diagnose.h"

#include <onnx/onnx_pb.h>

#include "base/error.h"
#include "onnx/provenance.h"
#include "onnx/walk.h"

namespace onnxtrain {
namespace {

const ::onnx::NodeProto* maker_of(const Model& model, const std::string& name) {
  for (const ::onnx::NodeProto& node : model.proto->graph().node()) {
    if (std::ranges::count(node.output(), name) > 0) return &node;
  }
  return nullptr;
}

Names deleted_parameters(const Model& model, const Provenance& provenance) {
  std::set<std::string> missing = provenance.parameters();
  for (const auto& [name, tensor] : model.initializers) {
    missing.erase(name);
    for (const std::string& source : provenance.folded_from(name)) missing.erase(source);
  }
  return {missing.begin(), missing.end()};
}

// The legacy exporter numbers the kernel and bias that it computes from a Conv and a BatchNorm.
Names folded_convolutions(const Model& model) {
  Names nodes;
  for (const ::onnx::NodeProto& node : model.proto->graph().node()) {
    if (node.op_type() == "Conv" && node.input_size() == 3 &&
        node.input(1).starts_with("onnx::Conv") && model.initializers.contains(node.input(1))) {
      nodes.push_back(node.name());
    }
  }
  return nodes;
}

}  // namespace

bool is_computed(const Model& model, const std::string& name) {
  return maker_of(model, name) != nullptr;
}

std::set<std::string> needed_sources(const Model& model, const std::string& output) {
  return needed_sources(model.proto->graph(), {output});
}

std::optional<LastOp> input_of_last_op(const Model& model, const std::string& output,
                                       const Names& ops) {
  const ::onnx::NodeProto* node = maker_of(model, output);
  while (node != nullptr && node->op_type() == "Identity" && node->input_size() == 1)
    node = maker_of(model, node->input(0));
  if (node == nullptr || node->input_size() != 1 ||
      std::ranges::count(ops, qualified_op(*node)) == 0)
    return std::nullopt;
  return LastOp{node->op_type(), node->input(0)};
}

Names lost_in_export(const Model& model) {
  const Provenance provenance(model);
  Names warnings;
  if (const Names deleted = deleted_parameters(model, provenance); !deleted.empty()) {
    warnings.push_back(
        text("The exporter deleted these parameters, or folded them into other layers as it does "
             "BatchNorm, so they cannot train: {}. To keep them, export with "
             "torch.onnx.export(model, ..., optimize=False).",
             quoted_names(deleted)));
  }
  if (const Names folded = folded_convolutions(model);
      provenance.from_legacy_exporter() && !folded.empty()) {
    warnings.push_back(text(
        "The exporter folded BatchNorm into {}, so the model trains without it. To keep it, export "
        "with torch.onnx.export(model, ..., dynamo=False, do_constant_folding=False, "
        "training=torch.onnx.TrainingMode.TRAINING).",
        quoted_names(folded)));
  }
  return warnings;
}

}  // namespace onnxtrain
