#include "cpu/simd/adam_16_bit.h"
#include "cpu/simd/simd.h"
#include "ops/adam.h"
#include "ops/elementwise.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/element.cc"
#include <hwy/foreach_target.h>  // Includes this file again for each instruction set.

#include "cpu/simd/formulas-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxtrain::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::Rebind<uint8_t, Floats> kBytes;

template <class Lanes>
HWY_INLINE void store(Lanes lanes, Vector values, void* output) {
  lanes.store(values, static_cast<float*>(output));
}

template <class Lanes>
HWY_INLINE void store(Lanes lanes, Mask truths, void* output) {
  const auto ones = hn::IfThenElseZero(hn::RebindMask(kInts, truths), hn::Set(kInts, 1));
  lanes.store(hn::DemoteTo(kBytes, ones), kBytes, static_cast<uint8_t*>(output));
}

template <class Lanes>
HWY_INLINE Mask load_truths(Lanes lanes, const void* input) {
  const auto bytes = lanes.load(kBytes, static_cast<const uint8_t*>(input));
  return hn::RebindMask(kFloats, hn::PromoteTo(kInts, bytes) > hn::Zero(kInts));
}

#define ELEMENT_OP(Name, name, arity, kind, ...)                                              \
  IF_FLOATS_##kind(void name##_loop(const void* const* inputs, void* output, int64_t count) { \
    const auto* first = static_cast<const float*>(inputs[0]);                                 \
    const auto* last = static_cast<const float*>(inputs[(arity) - 1]);                        \
    for_each_vector(count, [=](auto lanes) HWY_ATTR {                                         \
      store(lanes, name##_formula(lanes.load(first), lanes.load(last)), output);              \
    });                                                                                       \
  })
#include "ops/element_ops.inc"
#undef ELEMENT_OP

void where_loop(const void* const* inputs, void* output, int64_t count) {
  const void* condition = inputs[0];
  const auto* a = static_cast<const float*>(inputs[1]);
  const auto* b = static_cast<const float*>(inputs[2]);
  for_each_vector(count, [=](auto lanes) HWY_ATTR {
    store(lanes, Select(load_truths(lanes, condition), lanes.load(a), lanes.load(b)), output);
  });
}

void float_from_bool(const void* const* inputs, void* output, int64_t count) {
  const void* truths = inputs[0];
  for_each_vector(count, [=](auto lanes) HWY_ATTR {
    store(lanes, hn::IfThenElseZero(load_truths(lanes, truths), K(1)), output);
  });
}

// It saturates, and makes zero of NaN.
void int64_from_float(const void* const* inputs, void* output, int64_t count) {
  constexpr hn::ScalableTag<int64_t> kLongs;
  constexpr hn::Rebind<float, decltype(kLongs)> kNarrow;
  for (int64_t at = 0; at < count; at += kLanes / 2) {
    const auto x = hn::LoadN(kNarrow, static_cast<const float*>(inputs[0]) + at, count - at);
    hn::StoreN(hn::PromoteTo(kLongs, hn::IfThenZeroElse(hn::IsNaN(x), x)), kLongs,
               static_cast<int64_t*>(output) + at, count - at);
  }
}

constexpr hn::Rebind<uint16_t, Floats> kBFloatBits;

template <class Lanes>
HWY_INLINE void store_at_random(Lanes lanes, Vector values, Vector draws, uint16_t* output) {
  const auto push = hn::BitCast(kWords, hn::ConvertInRangeTo(kInts, draws * K(ops::kCutBitsRange)));
  const auto bits = hn::ShiftRight<16>(hn::BitCast(kWords, values) + push);
  lanes.store(hn::TruncateTo(kBFloatBits, bits), kBFloatBits, output);
}

void round_at_random_loop(const void* const* inputs, void* output, int64_t count) {
  const auto* x = static_cast<const float*>(inputs[0]);
  const auto* draws = static_cast<const float*>(inputs[1]);
  for_each_vector(count, [=](auto lanes) HWY_ATTR {
    store_at_random(lanes, lanes.load(x), lanes.load(draws), static_cast<uint16_t*>(output));
  });
}

ElementLoop find(const Op& op) {
  if (&op == &ops::kRoundAtRandom) return round_at_random_loop;
#define ELEMENT_OP(Name, name, arity, kind, ...) \
  IF_FLOATS_##kind(if (&op == &ops::k##Name) return name##_loop;)
#include "ops/element_ops.inc"
#undef ELEMENT_OP
  return &op == &ops::kWhere ? where_loop : nullptr;
}

void uniform(uint64_t key, int64_t first, int64_t step, float* out, int64_t count) {
  const auto offsets = hn::Iota(kWords, 0) * word(step);
  for_each_vector(count, [=](auto lanes) HWY_ATTR {
    lanes.store(uniform_lanes(key, offsets + word(first + lanes.at * step)), out);
  });
}

using ops::AdamFactors;
HWY_INLINE Vector root(Vector x) { return hn::Sqrt(x); }
#define ADAM_INLINE HWY_INLINE
#include "ops/adam_formula.inc"

template <class Lanes>
HWY_INLINE Vector load_moment(Lanes lanes, const float* moments) {
  return lanes.load(moments);
}

template <class Lanes>
HWY_INLINE Vector load_moment(Lanes lanes, const uint16_t* moments) {
  const auto bits = hn::PromoteTo(kWords, lanes.load(kBFloatBits, moments));
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(bits));
}

// `Moment` is float, or uint16_t for the bits of a bfloat16.
template <class Moment>
void adam_loop(Buffers buffers, [[maybe_unused]] uint64_t key, int64_t first, int64_t count) {
  const auto factor = [&](int index)
                          HWY_ATTR { return hn::Set(kFloats, *buffers.in<float>(4 + index)); };
  const AdamFactors<Vector> factors{factor(0), factor(1), factor(2), factor(3),
                                    factor(4), factor(5), factor(6)};
  const float* weights = buffers.in<float>(0) + first;
  const float* gradient = buffers.in<float>(1) + first;
  const Moment* means = buffers.in<Moment>(2) + first;
  const Moment* squares = buffers.in<Moment>(3) + first;
  float* new_weights = buffers.out<float>(0) + first;
  Moment* new_means = buffers.out<Moment>(1) + first;
  Moment* new_squares = buffers.out<Moment>(2) + first;
  for_each_vector(count, [=, &factors](auto lanes) HWY_ATTR {
    Vector mean = load_moment(lanes, means);
    Vector square = load_moment(lanes, squares);
    take_in_gradient(factors, lanes.load(gradient), mean, square);
    lanes.store(stepped(factors, lanes.load(weights), mean, square), new_weights);
    if constexpr (std::is_same_v<Moment, float>) {
      lanes.store(mean, new_means);
      lanes.store(square, new_squares);
    } else {
      const Vector draws = uniform_lanes(key, hn::Iota(kWords, 0) + word(first + lanes.at));
      store_at_random(lanes, mean, draws, new_means);
      store_at_random(lanes, square, draws, new_squares);
    }
  });
}

void adam(Buffers buffers, int64_t first, int64_t count) {
  adam_loop<float>(buffers, 0, first, count);
}

Adam16BitLoop adam_16_bit() { return adam_loop<uint16_t>; }

const ElementLoops* element_table() {
  static constexpr ElementLoops kLoops{find, float_from_bool, int64_from_float, uniform, adam};
  return &kLoops;
}

}  // namespace
}  // namespace onnxtrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxtrain::cpu {

HWY_EXPORT(element_table);
const ElementLoops& element_loops() { return *HWY_DYNAMIC_DISPATCH(element_table)(); }

HWY_EXPORT(adam_16_bit);
Adam16BitLoop adam_16_bit_loop() { return HWY_DYNAMIC_DISPATCH(adam_16_bit)(); }

}  // namespace onnxtrain::cpu
#endif
