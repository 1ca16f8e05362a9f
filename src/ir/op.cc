#include "ir/op.h"

namespace onnxtrain {
namespace {

std::deque<Op>& mutable_table() {
  static std::deque<Op> table;
  return table;
}

}  // namespace

const Op& define(const Op& op) { return mutable_table().emplace_back(op); }

const std::deque<Op>& op_table() { return mutable_table(); }

const Op& kInput = define({.name = "input"});

const Op& kConstant = define({
    .name = "constant",
    .infer = [](const Values&, const Attrs& attrs) -> Types {
      return {{attrs.tensor.dtype(), to_dims(attrs.tensor.shape())}};
    },
});

const Op& kSizes = define({
    .name = "sizes",
    .infer = [](const Values&, const Attrs& attrs) -> Types {
      return {{attrs.dtype, to_dims(attrs.ints)}};
    },
    .evaluate =
        [](const Signature& signature, Buffers buffers) {
          const void* numbers = signature.dims.data();
          cast_loop(DType::kInt64, signature.outputs[0].dtype)(&numbers, buffers.out(),
                                                               std::ssize(signature.dims));
        },
});

const Op& kAssume = define({
    .name = "assume",
    .infer = [](const Values&, const Attrs&) -> Types { return {{DType::kBool}}; },
    .evaluate =
        [](const Signature& signature, Buffers buffers) {
          const Tensor& assumed = signature.attrs().tensor;
          const std::span actual(buffers.in(0), assumed.byte_size());
          if (!std::ranges::equal(actual, assumed.bytes())) {
            throw Surprise(signature.attrs().ints[0],
                           Tensor::copy_of(assumed.dtype(), assumed.shape(), actual));
          }
          *buffers.out<bool>() = true;
        },
});

double flops_of(const Signature& signature) {
  const Op& op = *signature.node->op;
  return op.flops != nullptr ? op.flops(signature)
                             : static_cast<double>(signature.outputs[0].size());
}

Signature dense_signature(const Node& node, const Binding& binding) {
  Signature signature{.node = &node, .binding = &binding, .dims = binding(node.attrs.dims)};
  for (const Value input : node.inputs) {
    signature.inputs.push_back(Layout::dense(input.dtype(), binding(input.shape())));
  }
  for (const Type& type : node.types) {
    signature.outputs.push_back(Layout::dense(type.dtype, binding(type.shape)));
  }
  return signature;
}

}  // namespace onnxtrain
