#include "ops/conv.h"

#include "cpu/depthwise.h"
#include "cpu/kernels.h"
#include "cpu/narrow_conv.h"
#include "cpu/patch_conv.h"
#include "cpu/pointwise.h"
#include "cpu/winograd.h"

// Chooses among the ways to run the three convolutions.
namespace onnxtrain::cpu {
namespace {

enum class Method : uint8_t { kDepthwise, kPointwise, kNarrow, kPatches };

// What the choice depends on. `size` gives a Dim's number.
struct Conv {
  ops::Window window;
  int64_t inputs, outputs;  // The channels in each group.
  bool transposed;

  template <class Size>
  Conv(const Node& node, const Size& size)
      : window(ops::Window::from(node.attrs)), transposed(node.op == &ops::kConvInputGrad) {
    const Value weights = node.op == &ops::kConvWeightGrad ? node.output() : node.inputs[1];
    inputs = size(weights.dim(-2));
    outputs = size(weights.dim(-1)) / window.groups;
  }

  explicit Conv(const Signature& signature) : Conv(*signature.node, *signature.binding) {}

  Method method() const {
    if (inputs == 1 && outputs == 1) return Method::kDepthwise;
    const auto is_one = [](int64_t size) { return size == 1; };
    if (std::ranges::all_of(window.kernel, is_one) && std::ranges::all_of(window.strides, is_one) &&
        identical(window.padding, Dims(window.rank())) && identical(window.input, window.output)) {
      return window.groups == 1 ? Method::kPointwise : Method::kPatches;
    }
    return (transposed ? is_narrow(outputs, inputs) : is_narrow(inputs, outputs))
               ? Method::kNarrow
               : Method::kPatches;
  }
};

Streaming streaming(const Node& node) {
  // More weights than this would not stay in the cache beside the images.
  constexpr int64_t kMostWeights = 64 << 10;
  bool varies = false;
  const Conv conv(node, [&](Dim size) { return varies |= !size.is_constant(), size.hint(); });
  const Method method = conv.method();
  if (varies || method == Method::kPatches || conv.inputs == 0 || conv.outputs == 0)
    return Streaming::kNone;
  if (method == Method::kPointwise)
    return conv.inputs * conv.outputs <= kMostWeights ? Streaming::kPixels : Streaming::kNone;
  const bool may_gain =
      method == Method::kNarrow && suits_winograd(conv.window, conv.inputs, conv.outputs);
  return conv.window.rank() == 2 && !may_gain ? Streaming::kWindows : Streaming::kNone;
}

StagePointer make_stage(const Signature& signature) {
  const Conv conv(signature);
  const bool of_weights = signature.node->op == &ops::kConvWeightGrad;
  switch (conv.method()) {
    case Method::kDepthwise:
      return of_weights ? depthwise_weight_grad_stage(signature)
                        : depthwise_stage(signature, conv.transposed);
    case Method::kPointwise:
      return of_weights ? pointwise_weight_grad_stage(signature)
                        : pointwise_stage(signature, conv.transposed);
    default:
      return of_weights ? narrow_weight_grad_stage(signature)
                        : narrow_conv_stage(signature, conv.transposed);
  }
}

template <Kernel (*kByPatches)(const Signature&, ThreadPool&)>
Kernel prepare(const Signature& signature, ThreadPool& pool) {
  const Conv conv(signature);
  if (suits_winograd(conv.window, conv.inputs, conv.outputs)) {
    if (std::optional<Kernel> kernel = prepare_winograd(signature, pool)) return *std::move(kernel);
  }
  const Method method = conv.method();
  return method == Method::kPatches || method == Method::kPointwise
             ? kByPatches(signature, pool)
             : run_alone(make_stage(signature), pool);
}

const bool kAdded = add_kernels({
    {.op = ONNXTRAIN_FOR_OP(kConv),
     .prepare = prepare<prepare_patch_conv>,
     .streaming = streaming,
     .make_stage = make_stage},
    {.op = ONNXTRAIN_FOR_OP(kConvInputGrad),
     .prepare = prepare<prepare_patch_input_grad>,
     .streaming = streaming,
     .make_stage = make_stage},
    {.op = ONNXTRAIN_FOR_OP(kConvWeightGrad),
     .prepare = prepare<prepare_patch_weight_grad>,
     .streaming = streaming,
     .make_stage = make_stage},
});

}  // namespace
}  // namespace onnxtrain::cpu
