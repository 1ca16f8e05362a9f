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
});

}  // namespace onnxtrain::ops
