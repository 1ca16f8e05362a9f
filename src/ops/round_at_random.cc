#include "ops/round_at_random.h"

#include <bit>

#include "ops/elementwise.h"
#include "ops/random.h"

namespace onnxtrain::ops {
namespace {

void round_all(const void* const* inputs, void* output, int64_t count) {
  const auto* x = static_cast<const float*>(inputs[0]);
  const auto* draws = static_cast<const float*>(inputs[1]);
  for (int64_t i = 0; i < count; ++i) {
    const auto push = static_cast<uint32_t>(draws[i] * kCutBitsRange);
    static_cast<uint16_t*>(output)[i] = (std::bit_cast<uint32_t>(x[i]) + push) >> 16;
  }
}

}  // namespace

const Op& kRoundAtRandom = define({
    .name = "round_at_random",
    .infer = [](const Values& inputs, const Attrs&) -> Types {
      return {{DType::kBFloat16, inputs[0].shape()}};
    },
    .gradient = [](const Backward&) { return Values(); },
    .element_loop = [](const Node&) -> ElementLoop { return round_all; },
    .example = [](Sampler& s) -> Values {
      const Value x = cast(s.indices({s.size(), s.size()}, 1 << 20) - 1e5, DType::kFloat32);
      return {stored_like(cast(x, DType::kBFloat16), x, {s.indices({}, 1000), s.pick(0, 9)})};
    },
});

Value stored_like(Value state, Value x, const Draws& draws) {
  if (state.dtype() == x.dtype()) return x;
  return x.graph().apply(
      kRoundAtRandom, {cast(x, DType::kFloat32), uniform(draws.key, draws.stream, x.shape())})[0];
}

}  // namespace onnxtrain::ops
