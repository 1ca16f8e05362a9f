#include "ops/fused.h"

#include "ops/conv.h"
#include "ops/norm.h"

namespace onnxtrain::ops {
namespace {

Types infer_from_body(const Values& /*inputs*/, const Attrs& attrs) {
  Types types;
  for (const Value output : attrs.body->outputs) types.push_back(output.type());
  return types;
}

double body_flops(const Signature& signature) {
  double total = 0;
  for (const Node& node : signature.attrs().body->nodes()) {
    if (node.op != &kInput) total += flops_of(dense_signature(node, *signature.binding));
  }
  return total;
}

}  // namespace

const Op& kFused = define({.name = "fused", .infer = infer_from_body, .flops = body_flops});
const Op& kPipeline = define({.name = "pipeline", .infer = infer_from_body, .flops = body_flops});

bool is_image(Value output) {
  const Node& node = output.node();
  if (node.op == &kFused) return identical(output.shape(), node.attrs.dims);
  return node.op != &kMoments && node.op != &kConvWeightGrad;
}

}  // namespace onnxtrain::ops
