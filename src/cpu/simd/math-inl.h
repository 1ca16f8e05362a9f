// Vector arithmetic that the element and row loops share. Like Highway's own -inl.h headers, it
// is included once for each instruction set, so its guard toggles.
#if defined(ONNXTRAIN_SIMD_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ONNXTRAIN_SIMD_MATH_INL_H
#undef ONNXTRAIN_SIMD_MATH_INL_H
#else
#define ONNXTRAIN_SIMD_MATH_INL_H
#endif

#include <hwy/highway.h>

#include <array>
#include <cstdint>
#include <limits>
#include <numbers>

#include "base/random.h"

HWY_BEFORE_NAMESPACE();
namespace onnxtrain::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
using Mask = hn::Mask<Floats>;
inline constexpr Floats kFloats;
inline constexpr hn::RebindToSigned<Floats> kInts;
inline constexpr hn::RebindToUnsigned<Floats> kWords;
inline constexpr int64_t kLanes = hn::MaxLanes(kFloats);
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vector splat(double number) { return hn::Set(kFloats, static_cast<float>(number)); }

// One vector's worth of an array: all its lanes, or the few left at the end.
template <bool kWhole>
struct Lanes {
  int64_t at;
  int64_t count;

  template <class Tag>
  HWY_INLINE auto load(Tag tag, const hn::TFromD<Tag>* array) const {
    return kWhole ? hn::LoadU(tag, array + at) : hn::LoadN(tag, array + at, count);
  }
  HWY_INLINE Vector load(const float* array) const { return load(kFloats, array); }

  template <class Tag>
  HWY_INLINE void store(hn::Vec<Tag> values, Tag tag, hn::TFromD<Tag>* array) const {
    kWhole ? hn::StoreU(values, tag, array + at) : hn::StoreN(values, tag, array + at, count);
  }
  HWY_INLINE void store(Vector values, float* array) const { store(values, kFloats, array); }

  // Replaces the lanes past the end.
  HWY_INLINE Vector padded(Vector values, float filler) const {
    return kWhole ? values : hn::IfThenElse(hn::FirstN(kFloats, count), values, splat(filler));
  }
};

template <class Body>
HWY_INLINE void for_each_vector(int64_t count, const Body& body) {
  int64_t at = 0;
  _Pragma("GCC unroll 4") for (; at + kLanes <= count; at += kLanes) body(Lanes<true>{at, kLanes});
  if (at < count) body(Lanes<false>{at, count - at});
}

// Coefficients run from the highest power down.
template <class... Rest>
HWY_INLINE Vector polynomial(Vector x, double first, Rest... rest) {
  Vector result = splat(first);
  ((result = hn::MulAdd(result, x, splat(rest))), ...);
  return result;
}

// 2^n e^r with |r| <= ln(2) / 2. A result below the least normal float is zero.
HWY_INLINE Vector exponential(Vector x) {
  constexpr double kLn2High = 0.693359375;  // Short, so that n times it is exact.
  const Vector bounded = hn::IfThenElse(x > splat(89), splat(89), x);
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
  const Vector shifted = hn::MulAdd(bounded, splat(std::numbers::log2e), splat(0x1.8p23));
  const Vector n = shifted - splat(0x1.8p23);
  const Vector r = hn::NegMulAdd(n, splat(std::numbers::ln2 - kLn2High),
                                 hn::NegMulAdd(n, splat(kLn2High), bounded));
  // Twice e^r, times 2^(n - 1), which is finite even for n = 128.
  const Vector twice = polynomial(r, 2 * 0.00139411264, 2 * 0.00836677165, 2 * 0.0416663527,
                                  2 * 0.16666541, 1, 2, 2);
  const auto exponent = hn::ShiftLeft<23>(hn::BitCast(kInts, shifted) + hn::Set(kInts, 126));
  return hn::IfThenZeroElse(x < splat(-87), twice * hn::BitCast(kFloats, exponent));
}

HWY_INLINE Vector hyperbolic_tangent(Vector x) {
  const Vector square = x * x;
  const Vector series = x * polynomial(square, 62.0 / 2835, -17.0 / 315, 2.0 / 15, -1.0 / 3, 1);
  const Vector decay = exponential(hn::Abs(x) * splat(-2));
  return hn::IfThenElse(square < splat(0.1), series,
                        hn::CopySign((splat(1) - decay) / (splat(1) + decay), x));
}

HWY_INLINE auto word(uint64_t number) { return hn::Set(kWords, static_cast<uint32_t>(number)); }

// `uniform_at` for each position.
HWY_INLINE Vector uniform_lanes(uint64_t key, hn::Vec<decltype(kWords)> positions) {
  ONNXTRAIN_RANDOM_BITS(bits, positions, key, word);
  return hn::ConvertTo(kFloats, hn::BitCast(kInts, bits)) * splat(kRandomBitsToUnit);
}

// A rational fit, within 2e-8 of erf up to where float32 rounds erf to one.
HWY_INLINE Vector error_function(Vector x) {
  const Vector square = x * x;
  const Vector numerator = polynomial(square, 2.06646915e-06, 0.000285063031, 0.00373837806,
                                      0.0526681817, 0.189667555, 1.12837915);
  const Vector denominator =
      polynomial(square, 3.82700217e-05, 0.00115738414, 0.014914341, 0.113819262, 0.501421275, 1);
  return hn::IfThenElse(square > splat(3.9 * 3.9), hn::CopySignToAbs(splat(1), x),
                        x * numerator / denominator);
}

}  // namespace onnxtrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
