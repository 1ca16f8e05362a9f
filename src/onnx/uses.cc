#include "onnx/uses.h"

#include <onnx/onnx_pb.h>

#include "base/dtype.h"
#include "onnx/tensors.h"
#include "onnx/walk.h"

namespace onnxtrain {
namespace {

bool passes_gradient(const ::onnx::NodeProto& node, int input) {
  const std::string op = qualified_op(node);
  if (op == "Cast") {
    const auto to = std::ranges::find(node.attribute(), "to", &::onnx::AttributeProto::name);
    return to != node.attribute().end() &&
           is_float(dtype_from_onnx(to->i()).value_or(DType::kBool));
  }
  // ONNX's schemas have such marks too, but deny a gradient to much that has one, such as an LSTM's
  // initial state. Integers need no mention here: the ops that make them from floats do.
  static const std::set<std::string> kPassNone = {"And",
                                                  "ArgMax",
                                                  "ArgMin",
                                                  "Bernoulli",
                                                  "BitCast",
                                                  "BitShift",
                                                  "BitwiseAnd",
                                                  "BitwiseNot",
                                                  "BitwiseOr",
                                                  "BitwiseXor",
                                                  "BlackmanWindow",
                                                  "Ceil",
                                                  "ConstantOfShape",
                                                  "DynamicQuantizeLinear",
                                                  "Equal",
                                                  "EyeLike",
                                                  "Floor",
                                                  "Greater",
                                                  "GreaterOrEqual",
                                                  "HammingWindow",
                                                  "HannWindow",
                                                  "Hardmax",
                                                  "IsInf",
                                                  "IsNaN",
                                                  "Less",
                                                  "LessOrEqual",
                                                  "MelWeightMatrix",
                                                  "Multinomial",
                                                  "NonMaxSuppression",
                                                  "NonZero",
                                                  "Pack",
                                                  "QLinearConv",
                                                  "QLinearMatMul",
                                                  "QuantizeLinear",
                                                  "RandomNormalLike",
                                                  "RandomUniformLike",
                                                  "Range",
                                                  "Round",
                                                  "Shape",
                                                  "Sign",
                                                  "Size",
                                                  "Unpack"};
  static const std::set<std::string> kPassOnlyFirst = {"CastLike",
                                                       "Dropout",
                                                       "MaxRoiPool",
                                                       "NegativeLogLikelihoodLoss",
                                                       "Resize",
                                                       "RoiAlign",
                                                       "SoftmaxCrossEntropyLoss",
                                                       "Upsample"};
  if (op == "OneHot") return input == 2;
  return !kPassNone.contains(op) && (input == 0 || !kPassOnlyFirst.contains(op));
}

}  // namespace

bool Use::is(std::string_view op, int position) const {
  return input == position && node->op_type() == op;
}

std::unordered_map<std::string, std::vector<Use>> find_uses(Model& model) {
  std::unordered_map<std::string, std::vector<Use>> uses;
  for (::onnx::NodeProto& outer : *model.proto->mutable_graph()->mutable_node()) {
    visit_nested(outer, [&](::onnx::NodeProto& node) {
      for (int i = 0; i < node.input_size(); ++i) uses[node.input(i)].push_back({&node, i});
    });
  }
  return uses;
}

std::set<std::string> reached_by_gradient(const Model& model, const std::string& output) {
  std::set<std::string> reached{output};
  const auto& nodes = model.proto->graph().node();
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if (std::ranges::none_of(node->output(),
                             [&](const std::string& name) { return reached.contains(name); }))
      continue;
    if (std::ranges::any_of(node->attribute(), &::onnx::AttributeProto::has_g)) {
      for (std::string& name : names_read(*node)) reached.insert(std::move(name));
      continue;
    }
    for (int i = 0; i < node->input_size(); ++i) {
      if (!node->input(i).empty() && passes_gradient(*node, i)) reached.insert(node->input(i));
    }
  }
  return reached;
}

}  // namespace onnxtrain
