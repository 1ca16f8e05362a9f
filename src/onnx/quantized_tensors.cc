#include "onnx/quantized_tensors.h"

#include <onnx/onnx_pb.h>

#include <cctype>
#include <unordered_map>

#include "base/dtype.h"
#include "base/error.h"
#include "onnx/tensors.h"
#include "onnx/walk.h"

namespace onnxtrain {
namespace {

using Makers = std::unordered_map<std::string, const ::onnx::NodeProto*>;

// A letter for each input: c for codes, s for a scale, z for a zero point and - for any other.
std::string roles_of_inputs(const ::onnx::NodeProto& node) {
  static const std::map<std::string, std::string> kRoles = {{"ConvInteger", "cczz"},
                                                            {"DequantizeLinear", "csz"},
                                                            {"DynamicQuantizeMatMul", "-csz"},
                                                            {"FakeQuant", "-sz"},
                                                            {"GatherBlockQuantized", "c-sz"},
                                                            {"MatMulInteger", "cczz"},
                                                            {"MatMulIntegerToFloat", "ccsszz"},
                                                            {"MatMulNBits", "-csz"},
                                                            {"QGemm", "cszcszcsz"},
                                                            {"QLinearAdd", "cszcszsz"},
                                                            {"QLinearConv", "cszcszszc"},
                                                            {"QLinearMatMul", "cszcszsz"},
                                                            {"QLinearMul", "cszcszsz"},
                                                            {"QLinearWhere", "-cszcszsz"},
                                                            {"QuantizeLinear", "-sz"}};
  if (const auto found = kRoles.find(node.op_type()); found != kRoles.end()) return found->second;
  if (node.op_type() != "QLinearConcat")
    return node.op_type().starts_with("QLinear") ? "cszsz" : "";
  std::string roles = "sz";
  while (std::ssize(roles) < node.input_size()) roles += "csz";
  return roles;
}

// Whether the name is the floats of an integer product, which the next Mul scales.
bool is_unscaled_sum(const std::string& name, const Makers& makers) {
  const auto cast = makers.find(name);
  if (cast == makers.end() || cast->second->op_type() != "Cast" || cast->second->input_size() != 1)
    return false;
  const auto sum = makers.find(cast->second->input(0));
  return sum != makers.end() && sum->second->op_type().ends_with("Integer");
}

// How many leading inputs of a node have the same role as its result.
int inputs_with_role(const ::onnx::NodeProto& node, char role) {
  static const std::set<std::string> kMoving = {"Expand",  "Gather",    "Identity", "Reshape",
                                                "Squeeze", "Transpose", "Unsqueeze"};
  const std::string& op = node.op_type();
  if (role == 's' && (op == "Mul" || op == "Div" || op == "Cast")) return node.input_size();
  return kMoving.contains(op) ? std::min(node.input_size(), 1) : 0;
}

const char* reason_for(char role) {
  if (role == 'c') return "quantized values, which stay packed; gradients pass through them";
  return role == 's' ? "a quantization scale" : "a quantization zero point";
}

}  // namespace

std::map<std::string, const char*> find_quantized_tensors(const Model& model) {
  Makers makers;
  std::vector<std::pair<std::string, char>> pending;
  visit_all_nodes(*model.proto, [&](const ::onnx::NodeProto& node) {
    for (const std::string& name : node.output()) makers[name] = &node;
    std::string roles = roles_of_inputs(node);
    if (node.op_type() == "Mul" && node.input_size() == 2) {
      if (is_unscaled_sum(node.input(0), makers)) roles = "-s";
      if (is_unscaled_sum(node.input(1), makers)) roles = "s";
    }
    for (int i = 0; i < std::min<int>(node.input_size(), std::ssize(roles)); ++i) {
      if (roles[i] != '-') pending.emplace_back(node.input(i), roles[i]);
    }
  });
  std::map<std::string, const char*> found;
  while (!pending.empty()) {
    const auto [name, role] = std::move(pending.back());
    pending.pop_back();
    const auto maker = makers.find(name);
    if (!found.emplace(name, reason_for(role)).second || maker == makers.end()) continue;
    for (int i = 0; i < inputs_with_role(*maker->second, role); ++i)
      pending.emplace_back(maker->second->input(i), role);
  }
  return found;
}

std::vector<std::array<std::string, 3>> describe_quantized_integers(const Model& model) {
  const std::map<std::string, const char*> reasons = find_quantized_tensors(model);
  std::vector<std::array<std::string, 3>> rows;
  for (const ::onnx::TensorProto& tensor : model.proto->graph().initializer()) {
    if (!reasons.contains(tensor.name()) ||
        is_float(dtype_from_onnx(tensor.data_type()).value_or(DType::kBool)))
      continue;
    std::string type = ::onnx::TensorProto_DataType_Name(tensor.data_type());
    for (char& letter : type) letter = static_cast<char>(std::tolower(letter));
    rows.push_back({tensor.name(),
                    type + to_string(Shape(tensor.dims().begin(), tensor.dims().end())),
                    reasons.at(tensor.name())});
  }
  return rows;
}

std::string name_before_quantization(std::string name, const Provenance& provenance) {
  for (const std::string_view suffix : {"_quantized", "_Q2", "_Q4", "_Q8", "_DQ"}) {
    if (name.ends_with(suffix)) name.resize(name.size() - suffix.size());
  }
  const Names folded = provenance.folded_from(name);
  return folded.size() == 1 ? folded[0] : name;
}

}  // namespace onnxtrain
