#include "ops/adam.h"

#include "ops/elementwise.h"

namespace onnxtrain::ops {
namespace {

Value root(Value x) { return sqrt(x); }

#define ADAM_INLINE
#include "ops/adam_formula.inc"

Values spell_out(const AdamFactors<Value>& factors, Value weights, Value gradient,
                 const Values& slots, const Draws& draws) {
  Values moments;
  for (const Value slot : slots) moments.push_back(cast(slot, weights.dtype()));
  take_in_gradient(factors, gradient, moments[0], moments[1]);
  if (moments.size() > 2) moments[2] = maximum(moments[2], moments[1]);
  Values results{stepped(factors, weights, moments[0], moments.back())};
  for (const Value moment : moments) results.push_back(stored_like(slots[0], moment, draws));
  return results;
}

Types infer(const Values& in, const Attrs& /*attrs*/) {
  return {in[0].type(), in[2].type(), in[3].type()};
}

Values decompose(const Values& in, const Attrs& attrs) {
  return spell_out({in[4], in[5], in[6], in[7], in[8], in[9], in[10]}, in[0], in[1], {in[2], in[3]},
                   attrs.ints.empty() ? Draws() : Draws{in[11], attrs.ints[0]});
}

double flops(const Signature& signature) {
  return 13 * static_cast<double>(signature.inputs[0].size());
}

// The moments are exact in float32, so that every way to compute them rounds to the same bfloat16.
Values example_in_16_bits(Sampler& s) {
  const Shape shape{s.size(), s.size()};
  const Value weights = s.floats(shape);
  const auto whole = [&](DType dtype) { return cast(s.indices(shape, 200), dtype); };
  const auto number = [&](double value) { return scalar_like(weights, value); };
  return adam_step({number(0.875), number(0.125), number(0.75), number(0.25), number(0.3),
                    number(0.1), number(0.9)},
                   weights, whole(weights.dtype()) - 100,
                   {whole(DType::kBFloat16), whole(DType::kBFloat16)},
                   {s.indices({}, 1000), s.pick(0, 9)});
}

}  // namespace

const Op& kAdam = define({
    .name = "adam",
    .infer = infer,
    .decompose = decompose,
    .flops = flops,
    .example =
        [](Sampler& s) {
          const Shape shape{s.size(), s.size()};
          const auto factor = [&] { return s.floats({}, 0.1, 1); };
          return adam_step({factor(), factor(), factor(), factor(), factor(), factor(), factor()},
                           s.floats(shape), s.floats(shape),
                           {s.floats(shape), s.floats(shape, 0.1, 2)});
        },
});

const Op& kAdam16Bit = define({
    .name = "adam_16_bit",
    .infer = infer,
    .decompose = decompose,
    .flops = flops,
    .example = example_in_16_bits,
});

Values adam_step(const AdamFactors<Value>& factors, Value weights, Value gradient,
                 const Values& slots, const Draws& draws) {
  if (slots.size() > 2 || !identical(gradient.shape(), weights.shape()))
    return spell_out(factors, weights, gradient, slots, draws);
  Values inputs{weights, gradient, slots[0], slots[1]};
  inputs.insert(inputs.end(), {factors.beta1, factors.intake1, factors.beta2, factors.intake2,
                               factors.step_size, factors.epsilon, factors.decay});
  if (slots[0].dtype() == weights.dtype()) return weights.graph().apply(kAdam, inputs);
  inputs.push_back(draws.key);
  return weights.graph().apply(kAdam16Bit, inputs, {.ints = {draws.stream}});
}

}  // namespace onnxtrain::ops
