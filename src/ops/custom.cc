#include "ops/custom.h"

#include <algorithm>

#include "base/error.h"
#include "ops/elementwise.h"

namespace onnxtrain::ops {
namespace {

// A tensor that owns a function and holds its address. A graph so keeps its functions alive, and
// tells them apart as it does constants.
template <class Function>
Tensor boxed(Function function) {
  struct Box {
    Function function;
    const Function* address = &function;
  };
  const std::shared_ptr<const Box> box(new Box{std::move(function)});
  return Tensor::view(DType::kUInt8, {sizeof(void*)}, static_cast<const void*>(&box->address), {},
                      box);
}

template <class Function>
const Function& unboxed(const Attrs& attrs) {
  return **reinterpret_cast<const Function* const*>(attrs.tensor.data());
}

Types declared_types(const Values&, const Attrs& attrs) {
  Types types;
  auto next = attrs.dims.begin();
  for (size_t i = 0; i < attrs.ints.size(); i += 2) {
    const auto first = std::exchange(next, next + attrs.ints[i + 1]);
    types.push_back({static_cast<DType>(attrs.ints[i]), Dims(first, next)});
  }
  return types;
}

std::vector<Tensor> views(const std::vector<Layout>& layouts, void* const* data) {
  std::vector<Tensor> tensors;
  for (const Layout& layout : layouts)
    tensors.push_back(Tensor::view(layout.dtype, layout.shape, *data++));
  return tensors;
}

Values refuse_gradient(const Backward& backward) {
  const std::string& key = backward.attrs().label;
  fail(
      "{} lies between the loss and what trains, but the custom op '{}' has no gradient. Give it "
      "one with register_gradient_definition, or stop the gradient at its inputs with "
      "register_custom_stop_gradient_edges",
      backward.node.origin ? *backward.node.origin : "a node", key);
}

Values follow_rule(const Backward& backward) {
  const int64_t results = backward.attrs().ints[0];
  const Values& operands = backward.node.inputs;
  const Values gradients = unboxed<GradientRule>(backward.attrs())(
      {{operands.begin() + results, operands.end()},
       backward.node.outputs(),
       backward.gradients,
       {backward.wanted.begin() + results, backward.wanted.end()}});
  Values all(results);
  all.insert(all.end(), gradients.begin(), gradients.end());
  return all;
}

}  // namespace

const Op& kCustom = define({
    .name = "custom",
    .infer = declared_types,
    .gradient = refuse_gradient,
    .evaluate =
        [](const Signature& signature, Buffers buffers) {
          kernel_of (*signature.node)(views(signature.inputs, buffers.inputs),
                                      views(signature.outputs, buffers.outputs));
        },
    // Integers, since it has no gradient.
    .example = [](Sampler& s) -> Values {
      const Value x = s.indices({2, s.size()}, 9);
      const auto reverse = [](std::span<const Tensor> inputs, std::span<const Tensor> outputs) {
        std::ranges::reverse_copy(inputs[0].values<int64_t>(), outputs[0].values<int64_t>().data());
      };
      return custom(x.graph(), "example::Reverse", reverse, {x}, {x.type()});
    },
});

const Op& kGivenGradient = define({
    .name = "given_gradient",
    .infer =
        [](const Values& inputs, const Attrs& attrs) {
          Types types;
          for (int64_t i = 0; i < attrs.ints[0]; ++i) types.push_back(inputs[i].type());
          return types;
        },
    .gradient = follow_rule,
    .decompose = [](const Values& inputs, const Attrs& attrs) -> Values {
      return {inputs.begin(), inputs.begin() + attrs.ints[0]};
    },
    .example = [](Sampler& s) -> Values {
      const Value x = s.floats({2, s.size()});
      return with_gradient({x}, {stop_gradient(x * x)}, [](const GradientRequest& request) {
        return Values{request.output_gradients[0] * request.inputs[0] * 2};
      });
    },
});

Values custom(Graph& graph, std::string key, CustomKernel kernel, Values inputs,
              const Types& outputs) {
  Attrs attrs{.label = std::move(key), .tensor = boxed(std::move(kernel))};
  for (const Type& type : outputs) {
    attrs.ints.insert(attrs.ints.end(), {static_cast<int64_t>(type.dtype), std::ssize(type.shape)});
    attrs.dims.insert(attrs.dims.end(), type.shape.begin(), type.shape.end());
  }
  return graph.apply(kCustom, std::move(inputs), std::move(attrs));
}

const CustomKernel& kernel_of(const Node& node) { return unboxed<CustomKernel>(node.attrs); }

Values with_gradient(const Values& inputs, const Values& outputs, GradientRule rule) {
  Values operands = outputs;
  operands.insert(operands.end(), inputs.begin(), inputs.end());
  return outputs[0].graph().apply(
      kGivenGradient, std::move(operands),
      {.ints = {std::ssize(outputs)}, .tensor = boxed(std::move(rule))});
}

}  // namespace onnxtrain::ops
