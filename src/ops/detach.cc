#include "ops/detach.h"

namespace onnxtrain::ops {

const Op& kDetach = define({
    .name = "detach",
    .infer = [](const Values& inputs, const Attrs&) -> Types { return {inputs[0].type()}; },
    .gradient = [](const Backward&) { return Values(1); },
    .view = [](const Signature& signature) { return View{signature.inputs[0].strides}; },
    // Integers, since its gradient is meant to differ from its derivative.
    .example = [](Sampler& s) -> Values { return {detach(s.indices({2, s.size()}, 9))}; },
});

Value detach(Value x) { return x.graph().apply(kDetach, {x})[0]; }

}  // namespace onnxtrain::ops
