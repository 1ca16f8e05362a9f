#include "onnx/provenance.h"

#include <onnx/onnx_pb.h>

#include <sstream>

#include "base/error.h"

namespace onnxtrain {
namespace {

std::string property(const auto& message, std::string_view key) {
  for (const auto& entry : message.metadata_props()) {
    if (entry.key() == key) return entry.value();
  }
  return "";
}

Names split(const std::string& line, char separator) {
  Names parts;
  std::istringstream stream(line);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

// The strings in a Python list such as "['a', 'b']".
Names quoted_strings(const std::string& list) {
  const Names parts = split(list, '\'');
  Names strings;
  for (size_t i = 1; i < parts.size(); i += 2) strings.push_back(parts[i]);
  return strings;
}

}  // namespace

Provenance::Provenance(const Model& model) {
  const ::onnx::GraphProto& graph = model.proto->graph();
  // Its lines read: p_fc_weight: PARAMETER target='fc.weight'
  const std::string signature = property(graph, "pkg.torch.export.ExportedProgram.graph_signature");
  for (const std::string& line : split(signature, '\n')) {
    const size_t colon = line.find(": PARAMETER target='");
    const Names target = quoted_strings(line);
    if (colon == std::string::npos || target.empty()) continue;
    parameters_.insert(parameter_of_placeholder_[line.substr(0, colon)] = target[0]);
  }
  from_dynamo_ = !signature.empty();
  from_legacy_exporter_ = model.written_by_pytorch() && !from_dynamo_;
  for (const ::onnx::ValueInfoProto& info : graph.value_info()) {
    Names sources = quoted_strings(property(info, "pkg.onnxscript.optimizer.folded_from"));
    std::erase_if(sources, [this](const std::string& name) { return !is_parameter(name); });
    if (!sources.empty()) folded_from_[info.name()] = std::move(sources);
  }
}

Names Provenance::folded_from(const std::string& initializer) const {
  const auto found = folded_from_.find(initializer);
  return found == folded_from_.end() ? Names() : found->second;
}

std::string Provenance::parameter_at(const ::onnx::NodeProto& node, int input) const {
  // It reads: %linear : ... call_function[target=aten.linear](args = (%x, %p_fc_weight,
  // %p_fc_bias))
  const std::string call = property(node, "pkg.torch.onnx.fx_node");
  // A layer that absorbed a BatchNorm carries the BatchNorm's record.
  const bool calls_batch_norm = call.find("batch_norm", call.find("target=")) < call.find("(args");
  if (calls_batch_norm && node.op_type() != "BatchNormalization") return "";
  Names arguments;
  for (const std::string& part : split(call, '%')) {
    const auto found = parameter_of_placeholder_.find(part.substr(0, part.find_first_of(",)] ")));
    if (found != parameter_of_placeholder_.end()) arguments.push_back(found->second);
  }
  if (arguments.empty()) return "";
  // A layer's weight comes before its bias in ONNX's node, and in PyTorch's call but for addmm.
  // Where the layer became several nodes, the one that adds has the bias.
  if (call.find("aten.addmm") != std::string::npos) std::ranges::reverse(arguments);
  const size_t position = node.op_type() == "Add" ? arguments.size() - 1 : std::max(input - 1, 0);
  return position < arguments.size() ? arguments[position] : "";
}

std::string Provenance::module_of(const ::onnx::NodeProto& node) const {
  if (from_dynamo_) {
    const Names scopes = quoted_strings(property(node, "pkg.torch.onnx.name_scopes"));
    return scopes.size() < 2 ? "" : scopes[scopes.size() - 2];
  }
  // It reads: /encoder/layer.0/query/MatMul. A child of a container repeats the container's name.
  const Names scopes = node.name().starts_with('/') ? split(node.name(), '/') : Names();
  Names path;
  for (size_t i = 1; i + 1 < scopes.size(); ++i) {
    if (!path.empty() && scopes[i].starts_with(path.back() + ".")) path.pop_back();
    path.push_back(scopes[i]);
  }
  return join(path, ".");
}

}  // namespace onnxtrain
