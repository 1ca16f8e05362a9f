#include "ops/advance_key.h"

#include "base/random.h"

namespace onnxtrain::ops {
namespace {

// The inverse of `derive_key`. The factors are the inverses of its own, modulo 2^64.
constexpr uint64_t key_behind(uint64_t bits, uint64_t salt) {
  bits = (bits ^ (bits >> 31) ^ (bits >> 62)) * 0x319642b2d24d8ec3;
  bits = (bits ^ (bits >> 27) ^ (bits >> 54)) * 0x96de1b173f119089;
  return (bits ^ (bits >> 30) ^ (bits >> 60)) - (salt + 1) * 0x9e3779b97f4a7c15;
}

// A position is only ever added to the low half of a stream's key.
constexpr uint64_t advanced(uint64_t key, uint64_t stream, uint64_t distance) {
  constexpr uint64_t kLow = 0xffffffff;
  const uint64_t own = derive_key(key, stream);
  return key_behind((own & ~kLow) | ((own + distance) & kLow), stream);
}

static_assert(uniform_at(derive_key(advanced(11, 7, 4'000'000'000), 7), 5) ==
              uniform_at(derive_key(11, 7), 4'000'000'005));

}  // namespace

const Op& kAdvanceKey = define({
    .name = "advance_key",
    .infer = [](const Values& inputs, const Attrs&) -> Types { return {inputs[0].type()}; },
    .evaluate =
        [](const Signature& signature, Buffers buffers) {
          *buffers.out<uint64_t>() =
              advanced(*buffers.in<uint64_t>(0), signature.attrs().ints[0], signature.dims[0]);
        },
    .example = [](Sampler& s) -> Values {
      return {advance_key(s.indices({}, 1000), s.pick(0, 9), s.size())};
    },
});

Value advance_key(Value key, int64_t stream, Dim distance) {
  return key.graph().apply(kAdvanceKey, {key}, {.ints = {stream}, .dims = {distance}})[0];
}

}  // namespace onnxtrain::ops
