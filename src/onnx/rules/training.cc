#include "base/error.h"
#include "onnx/node.h"
#include "ops/elementwise.h"
#include "ops/stand_in.h"

// What ONNX Runtime Training puts in the forward part of its artifacts. Most are standard ops with
// more outputs, which only its own backward pass reads.
namespace onnxtrain {
namespace {

using namespace ops;

Results as_standard_op(const OnnxNode& node, std::string_view op) {
  return lowering_rules().at(op).lower(node);
}

Results lower_scaled_sum(const OnnxNode& node) {
  Value sum = node.input(0) * node.real("scale_0");
  for (int i = 1; i < node.input_count(); ++i)
    sum = sum + node.input(i) * node.real(text("scale_{}", i));
  return {sum};
}

Results lower_fake_quant(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value scale = stop_gradient(node.input(1));
  const Value zero_point = stop_gradient(cast(node.input(2), x.dtype()));
  const Value codes =
      round_to_codes(x / scale, zero_point, static_cast<double>(node.integer("quant_min", 0)),
                     static_cast<double>(node.integer("quant_max", 255)));
  return {(codes - zero_point) * scale, equal(codes, round(x / scale) + zero_point)};
}

const bool kAdded = add_lowerings({
    {"com.microsoft.BatchNormInternal",
     [](const OnnxNode& node) { return as_standard_op(node, "BatchNormalization"); }},
    {"com.microsoft.ConcatTraining",
     [](const OnnxNode& node) { return as_standard_op(node, "Concat"); }},
    {"com.microsoft.FakeQuant", lower_fake_quant},
    {"com.microsoft.GRUTraining", [](const OnnxNode& node) { return as_standard_op(node, "GRU"); }},
    {"com.microsoft.LSTMTraining",
     [](const OnnxNode& node) { return as_standard_op(node, "LSTM"); }},
    {"com.microsoft.ScaledSum", lower_scaled_sum},
});

}  // namespace
}  // namespace onnxtrain
