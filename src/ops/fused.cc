#include "ops/fused.h"

namespace onnxtrain::ops {

const Op& kFused = define({
    .name = "fused",
    .infer =
        [](const Values&, const Attrs& attrs) {
          Types types;
          for (const Value output : attrs.body->outputs) types.push_back(output.type());
          return types;
        },
    .flops =
        [](const Signature& signature) {
          const size_t members = signature.attrs().body->nodes().size() - signature.inputs.size();
          return static_cast<double>(element_count(signature.dims)) * static_cast<double>(members);
        },
});

}  // namespace onnxtrain::ops
