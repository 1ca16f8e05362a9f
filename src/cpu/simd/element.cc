#include <cmath>

#include "cpu/simd/simd.h"
#include "ops/elementwise.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/element.cc"
#include <hwy/foreach_target.h>  // Includes this file again for each instruction set.

#include <hwy/contrib/math/math-inl.h>

#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxtrain::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::Rebind<uint8_t, Floats> kBytes;

// For the few arguments where a vector approximation does not hold.
HWY_NOINLINE Vector lane_by_lane(float (*function)(float, float), Vector a, Vector b) {
  HWY_ALIGN float first[kLanes];
  HWY_ALIGN float second[kLanes];
  hn::Store(a, kFloats, first);
  hn::Store(b, kFloats, second);
  for (int64_t i = 0; i < kLanes; ++i) first[i] = function(first[i], second[i]);
  return hn::Load(kFloats, first);
}

float plain_sine(float a, float /*unused*/) { return std::sin(a); }
float plain_cosine(float a, float /*unused*/) { return std::cos(a); }
float plain_arc_tangent(float a, float /*unused*/) { return std::atan(a); }
float plain_area_sine(float a, float /*unused*/) { return std::asinh(a); }
float plain_remainder(float a, float b) { return std::fmod(a, b); }
float plain_power(float a, float b) { return std::pow(a, b); }

HWY_INLINE bool all_moderate(Vector a) { return hn::AllTrue(kFloats, hn::Abs(a) < splat(3e4)); }

// The formulas' vocabulary on vectors.
// NOLINTBEGIN(readability-identifier-naming)
HWY_INLINE Vector K(double number) { return splat(number); }
HWY_INLINE Vector Select(Mask condition, Vector a, Vector b) {
  return hn::IfThenElse(condition, a, b);
}
HWY_INLINE Mask Either(Mask a, Mask b) { return hn::Or(a, b); }
HWY_INLINE Mask IsNotANumber(Vector a) { return hn::IsNaN(a); }
HWY_INLINE Vector Negate(Vector a) { return hn::Neg(a); }
HWY_INLINE Vector Magnitude(Vector a) { return hn::Abs(a); }
HWY_INLINE Vector Divide(Vector a, Vector b) { return a / b; }
HWY_INLINE Vector RoundDown(Vector a) { return hn::Floor(a); }
HWY_INLINE Vector RoundToEven(Vector a) { return hn::Round(a); }
HWY_INLINE Vector SquareRoot(Vector a) { return hn::Sqrt(a); }
HWY_INLINE Vector Exponential(Vector a) { return exponential(a); }
HWY_INLINE Vector HyperbolicTangent(Vector a) { return hyperbolic_tangent(a); }
HWY_INLINE Vector ErrorFunction(Vector a) { return error_function(a); }

HWY_INLINE Vector Logarithm(Vector a) {
  const Vector edge = Select(a == K(0), K(-kInfinity), Select(a < K(0), hn::NaN(kFloats), a));
  return Select(hn::And(a > K(0), a < K(kInfinity)), hn::Log(kFloats, a), edge);
}

// log(u) * a / (u - 1) undoes the rounding of u = 1 + a.
HWY_INLINE Vector LogarithmOfOnePlus(Vector a) {
  const Vector u = a + K(1);
  return Select(Either(u == K(1), u == K(kInfinity)), a, Logarithm(u) * (a / (u - K(1))));
}

HWY_INLINE Vector Sine(Vector a) {
  return all_moderate(a) ? hn::Sin(kFloats, a) : lane_by_lane(plain_sine, a, a);
}

HWY_INLINE Vector Cosine(Vector a) {
  return all_moderate(a) ? hn::Cos(kFloats, a) : lane_by_lane(plain_cosine, a, a);
}

HWY_INLINE Vector ArcTangent(Vector a) {
  return all_moderate(a) ? hn::Atan(kFloats, a) : lane_by_lane(plain_arc_tangent, a, a);
}

HWY_INLINE Vector AreaSine(Vector a) {
  return all_moderate(a) ? hn::Asinh(kFloats, a) : lane_by_lane(plain_area_sine, a, a);
}

HWY_INLINE Vector ExponentialMinusOne(Vector a) {
  return Select(hn::Abs(a) < K(1), hn::Expm1(kFloats, a), exponential(a) - K(1));
}

// The error of exp(b log a) grows with its exponent, so it serves only small ones.
HWY_INLINE Vector Power(Vector a, Vector b) {
  const Vector exponent = b * Logarithm(a);
  return hn::AllTrue(kFloats, hn::Abs(exponent) < K(16)) ? exponential(exponent)
                                                         : lane_by_lane(plain_power, a, b);
}

HWY_INLINE Vector TruncatedRemainder(Vector a, Vector b) {
  return lane_by_lane(plain_remainder, a, b);
}
// NOLINTEND(readability-identifier-naming)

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

// Integer ops have no loop here.
#define IF_FLOATS_Integer(...)
#define IF_FLOATS_Float(...) __VA_ARGS__
#define IF_FLOATS_Number(...) __VA_ARGS__
#define IF_FLOATS_Compare(...) __VA_ARGS__

#define ELEMENT_OP(Name, name, arity, kind, domain, formula, ...)                             \
  IF_FLOATS_##kind(void name##_loop(const void* const* inputs, void* output, int64_t count) { \
    const auto* first = static_cast<const float*>(inputs[0]);                                 \
    const auto* last = static_cast<const float*>(inputs[(arity) - 1]);                        \
    for_each_vector(count, [=](auto lanes) HWY_ATTR {                                         \
      const Vector a = lanes.load(first);                                                     \
      [[maybe_unused]] const Vector b = lanes.load(last);                                     \
      store(lanes, formula, output);                                                          \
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

const ElementLoops* element_table() {
  static constexpr ElementLoops kLoops{find, float_from_bool, uniform};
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
