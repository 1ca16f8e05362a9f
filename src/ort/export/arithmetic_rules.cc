#include "base/error.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/reduce.h"
#include "ops/scan.h"
#include "ops/softmax.h"
#include "ort/export/rules.h"

namespace onnxtrain {
namespace {

using namespace ops;

// The ops that ONNX has under another name, and with no attributes.
const std::map<const Op*, std::string>& counterparts() {
  static const std::map<const Op*, std::string> table{
      {&kAdd, "Add"},           {&kSub, "Sub"},
      {&kMul, "Mul"},           {&kDiv, "Div"},
      {&kPow, "Pow"},           {&kMaximum, "Max"},
      {&kMinimum, "Min"},       {&kEqual, "Equal"},
      {&kLess, "Less"},         {&kLessEqual, "LessOrEqual"},
      {&kNeg, "Neg"},           {&kAbs, "Abs"},
      {&kSign, "Sign"},         {&kFloor, "Floor"},
      {&kRound, "Round"},       {&kSqrt, "Sqrt"},
      {&kExp, "Exp"},           {&kLog, "Log"},
      {&kAtan, "Atan"},         {&kAsinh, "Asinh"},
      {&kSin, "Sin"},           {&kCos, "Cos"},
      {&kTanh, "Tanh"},         {&kErf, "Erf"},
      {&kRelu, "Relu"},         {&kSigmoid, "Sigmoid"},
      {&kSoftplus, "Softplus"}, {&kWhere, "Where"},
      {&kSoftmax, "Softmax"},   {&kLogSoftmax, "LogSoftmax"}};
  return table;
}

Names write_counterpart(NodeWriter& out, const Node& node, const Names& inputs) {
  return {out.add(counterparts().at(node.op), inputs)};
}

Names write_remainder(NodeWriter& out, const Node& /*node*/, const Names& inputs) {
  return {out.add("Mod", inputs, {{"fmod", 1}})};
}

Names write_cast(NodeWriter& out, const Node& node, const Names& inputs) {
  return {out.cast(inputs[0], node.attrs.dtype)};
}

Names write_matmul(NodeWriter& out, const Node& /*node*/, const Names& inputs) {
  const std::string product = out.add("MatMul", {inputs[0], inputs[1]});
  return {inputs.size() > 2 ? out.add("Add", {product, inputs[2]}) : product};
}

Names write_reduction(NodeWriter& out, const Node& node, const Names& inputs) {
  constexpr int kOpsetWithAxesAsInput = 18;
  const char* op = node.op == &kReduceSum   ? "ReduceSum"
                   : node.op == &kReduceMax ? "ReduceMax"
                   : node.op == &kReduceMin ? "ReduceMin"
                                            : "ReduceProd";
  if (node.op == &kReduceSum || out.opset() >= kOpsetWithAxesAsInput)
    return {out.add(op, {inputs[0], out.ints(node.attrs.ints)})};
  return {out.add(op, inputs, {{"axes", node.attrs.ints}})};
}

Names write_arg_max(NodeWriter& out, const Node& /*node*/, const Names& inputs) {
  return {out.add("ArgMax", inputs, {{"axis", -1}})};
}

Names write_top_indices(NodeWriter& out, const Node& node, const Names& inputs) {
  const Names outputs{out.fresh("TopK"), out.fresh("TopK")};
  out.add_as(outputs, "TopK", {inputs[0], out.size(node.attrs.dims[0])});
  return {outputs[1]};
}

Names write_running_sum(NodeWriter& out, const Node& node, const Names& inputs) {
  const std::string axis = out.reshape(out.ints({node.attrs.ints[0]}), {});
  return {out.add("CumSum", {inputs[0], axis}, {{"reverse", node.attrs.ints[1]}})};
}

}  // namespace

ExportRules arithmetic_rules() {
  ExportRules rules{{&kRemainder, write_remainder},     {&kCast, write_cast},
                    {&kMatMul, write_matmul},           {&kReduceSum, write_reduction},
                    {&kReduceMax, write_reduction},     {&kReduceMin, write_reduction},
                    {&kReduceProduct, write_reduction}, {&kArgMax, write_arg_max},
                    {&kTopIndices, write_top_indices},  {&kLinearScan, write_running_sum}};
  for (const auto& [op, name] : counterparts()) rules[op] = write_counterpart;
  return rules;
}

}  // namespace onnxtrain
