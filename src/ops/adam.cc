#include "ops/adam.h"

#include "ops/elementwise.h"

namespace onnxtrain::ops {
namespace {

Value root(Value x) { return sqrt(x); }

#define ADAM_INLINE
#include "ops/adam_formula.inc"

Values spell_out(const AdamFactors<Value>& factors, Value weights, Value gradient, Values slots) {
  take_in_gradient(factors, gradient, slots[0], slots[1]);
  if (slots.size() > 2) slots[2] = maximum(slots[2], slots[1]);
  slots.insert(slots.begin(), stepped(factors, weights, slots[0], slots.back()));
  return slots;
}

}  // namespace

const Op& kAdam = define({
    .name = "adam",
    .infer = [](const Values& inputs, const Attrs&) { return Types(3, inputs[0].type()); },
    .decompose =
        [](const Values& in, const Attrs&) {
          return spell_out({in[4], in[5], in[6], in[7], in[8], in[9], in[10]}, in[0], in[1],
                           {in[2], in[3]});
        },
    .flops =
        [](const Signature& signature) {
          return 13 * static_cast<double>(signature.inputs[0].size());
        },
    .example =
        [](Sampler& s) {
          const Shape shape{s.size(), s.size()};
          const auto factor = [&] { return s.floats({}, 0.1, 1); };
          return adam_step({factor(), factor(), factor(), factor(), factor(), factor(), factor()},
                           s.floats(shape), s.floats(shape),
                           {s.floats(shape), s.floats(shape, 0.1, 2)});
        },
});

Values adam_step(const AdamFactors<Value>& factors, Value weights, Value gradient,
                 const Values& slots) {
  if (slots.size() > 2 || !identical(gradient.shape(), weights.shape()))
    return spell_out(factors, weights, gradient, slots);
  return weights.graph().apply(
      kAdam, {weights, gradient, slots[0], slots[1], factors.beta1, factors.intake1, factors.beta2,
              factors.intake2, factors.step_size, factors.epsilon, factors.decay});
}

}  // namespace onnxtrain::ops
