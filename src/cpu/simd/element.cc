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

ElementLoop find(const Op& op) {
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

void adam(Buffers buffers, int64_t first, int64_t count) {
  const auto factor = [&](int index)
                          HWY_ATTR { return hn::Set(kFloats, *buffers.in<float>(4 + index)); };
  const AdamFactors<Vector> factors{factor(0), factor(1), factor(2), factor(3),
                                    factor(4), factor(5), factor(6)};
  const auto in = [&](int index) { return buffers.in<float>(index) + first; };
  const auto out = [&](int index) { return buffers.out<float>(index) + first; };
  for_each_vector(
      count, [&factors, weights = in(0), gradient = in(1), means = in(2), squares = in(3),
              new_weights = out(0), new_means = out(1), new_squares = out(2)](auto lanes) HWY_ATTR {
        Vector mean = lanes.load(means);
        Vector square = lanes.load(squares);
        take_in_gradient(factors, lanes.load(gradient), mean, square);
        lanes.store(stepped(factors, lanes.load(weights), mean, square), new_weights);
        lanes.store(mean, new_means);
        lanes.store(square, new_squares);
      });
}

const ElementLoops* element_table() {
  static constexpr ElementLoops kLoops{find, float_from_bool, uniform, adam};
  return &kLoops;
}

}  // namespace
}  // namespace onnxtrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxtrain::cpu {

HWY_EXPORT(element_table);
const ElementLoops& element_loops() { return *HWY_DYNAMIC_DISPATCH(element_table)(); }

}  // namespace onnxtrain::cpu
#endif
