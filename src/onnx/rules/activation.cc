#include "base/error.h"
#include "onnx/activations.h"
#include "onnx/node.h"
#include "ops/elementwise.h"

// ONNX's activations. At a kink, the gradient takes the side that PyTorch's does.
namespace onnxtrain {
namespace {

using namespace ops;

using Formula = Value (*)(Value x, const OnnxNode& node);

template <Formula kActivation>
Results plain(const OnnxNode& node) {
  return {kActivation(node.input(0), node)};
}

template <Formula kActivation>
Results gated(const OnnxNode& node) {
  return {kActivation(node.input(0), node) * node.input(1)};
}

template <Value (*kFunction)(Value)>
Results unary(const OnnxNode& node) {
  return {kFunction(node.input(0))};
}

Value gelu_of(Value x, const OnnxNode& node) {
  const std::string form = node.string("approximate", "none");
  if (form == "none") return gelu(x);
  if (form != "tanh") fail("approximate is '{}', but must be 'none' or 'tanh'", form);
  return approximate_gelu(x);
}

Value swish(Value x, const OnnxNode& node) { return x * sigmoid(x * node.real("alpha", 1)); }

Value leaky_relu(Value x, const OnnxNode& node) { return leaky(x, node.real("alpha", 0.01)); }
Value parametric_relu(Value x, const OnnxNode& node) { return leaky(x, node.input(1)); }

Value elu(Value x, const OnnxNode& node) { return exponential_unit(x, node.real("alpha", 1), 1); }
Value celu(Value x, const OnnxNode& node) {
  return exponential_unit(x, node.real("alpha", 1), node.real("alpha", 1));
}
Value selu(Value x, const OnnxNode& node) {
  return exponential_unit(x, node.real("alpha", kSeluAlpha), 1) * node.real("gamma", kSeluGamma);
}

Value hard_sigmoid(Value x, const OnnxNode& node) {
  return unit_clamp(x * node.real("alpha", 0.2) + node.real("beta", 0.5));
}
Value mish(Value x) { return x * tanh(softplus(x)); }
Value thresholded_relu(Value x, const OnnxNode& node) {
  return where(less(node.real("alpha", 1), x), x, 0);
}

Value shrink(Value x, const OnnxNode& node) {
  return where(less(node.real("lambd", 0.5), abs(x)), x - sign(x) * node.real("bias", 0), 0);
}

const bool kAdded = add_lowerings({
    {"Celu", plain<celu>},
    {"Elu", plain<elu>},
    {"GeGLU", gated<gelu_of>},
    {"Gelu", plain<gelu_of>},
    {"HardSigmoid", plain<hard_sigmoid>},
    {"HardSwish", unary<hard_swish>},
    {"LeakyRelu", plain<leaky_relu>},
    {"Mish", unary<mish>},
    {"PRelu", plain<parametric_relu>},
    {"Relu", unary<relu>},
    {"Selu", plain<selu>},
    {"Shrink", plain<shrink>},
    {"Sigmoid", unary<sigmoid>},
    {"Softplus", unary<softplus>},
    {"Softsign", unary<soft_sign>},
    {"SwiGLU", gated<swish>},
    {"Swish", plain<swish>},
    {"ThresholdedRelu", plain<thresholded_relu>},
});

}  // namespace
}  // namespace onnxtrain
