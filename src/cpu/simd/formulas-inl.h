// The formulas of `element_ops.inc` on vectors. It is included once for each instruction set.
#if defined(ONNXTRAIN_SIMD_FORMULAS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXTRAIN_SIMD_FORMULAS_INL_H
#undef ONNXTRAIN_SIMD_FORMULAS_INL_H
#else
#define ONNXTRAIN_SIMD_FORMULAS_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include <cmath>

#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxtrain::cpu::HWY_NAMESPACE {

// For the few arguments where a vector approximation does not hold.
inline HWY_NOINLINE Vector lane_by_lane(float (*function)(float, float), Vector a, Vector b) {
  HWY_ALIGN float first[kLanes];
  HWY_ALIGN float second[kLanes];
  hn::Store(a, kFloats, first);
  hn::Store(b, kFloats, second);
  for (int64_t i = 0; i < kLanes; ++i) first[i] = function(first[i], second[i]);
  return hn::Load(kFloats, first);
}

inline float plain_sine(float a, float /*unused*/) { return std::sin(a); }
inline float plain_cosine(float a, float /*unused*/) { return std::cos(a); }
inline float plain_arc_tangent(float a, float /*unused*/) { return std::atan(a); }
inline float plain_area_sine(float a, float /*unused*/) { return std::asinh(a); }
inline float plain_remainder(float a, float b) { return std::fmod(a, b); }
inline float plain_power(float a, float b) { return std::pow(a, b); }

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

// Integer ops have no formula here.
#define IF_FLOATS_Integer(...)
#define IF_FLOATS_Float(...) __VA_ARGS__
#define IF_FLOATS_Number(...) __VA_ARGS__
#define IF_FLOATS_Compare(...) __VA_ARGS__

#define ELEMENT_OP(Name, name, arity, kind, domain, formula, ...) \
  IF_FLOATS_##kind(                                               \
      HWY_INLINE auto name##_formula(Vector a, [[maybe_unused]] Vector b) { return formula; })
#include "ops/element_ops.inc"
#undef ELEMENT_OP

}  // namespace onnxtrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
