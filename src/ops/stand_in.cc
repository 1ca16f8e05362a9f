#include "ops/stand_in.h"

#include "ops/elementwise.h"
#include "ops/movement.h"

namespace onnxtrain::ops {
namespace {

// Beneath a transpose, so that images stay channels-last.
Value held(Value x) {
  return x.is(kTranspose) ? transpose(stop_gradient(x.operand(0)), x.node().attrs.ints)
                          : stop_gradient(x);
}

}  // namespace

const Op& kStandIn = define({
    .name = "stand_in",
    .infer = [](const Values& inputs, const Attrs&) -> Types { return {inputs[0].type()}; },
    .gradient = [](const Backward& backward) -> Values { return {backward.gradient()}; },
    .decompose = [](const Values& inputs, const Attrs&) -> Values { return {inputs[0]}; },
    .example = [](Sampler& s) -> Values {
      const Value x = s.floats({s.size()});
      return {with_stand_in(x * 2, x + x)};
    },
});

Value with_stand_in(Value x, Value stand_in) { return x.graph().apply(kStandIn, {x, stand_in})[0]; }

Value gradient_only(Value x) { return x - held(x); }

Value round_to_codes(Value x, Value zero_point, double least, double greatest) {
  const Value level = round(x) + zero_point;
  const Value codes = minimum(maximum(level, least), greatest);
  return codes + where_positive(0.5 - abs(level - codes), gradient_only(x));
}

}  // namespace onnxtrain::ops
