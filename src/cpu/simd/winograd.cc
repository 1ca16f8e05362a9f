#include "cpu/simd/winograd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/winograd.cc"
#include <hwy/foreach_target.h>  // Includes this file again for each instruction set.

#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxtrain::cpu::HWY_NAMESPACE {
namespace {

#define UNROLLED _Pragma("GCC unroll 6")

// The points are 0, a, -a, b, -b and infinity. These have half the error of the usual 1 and 2.
constexpr double kA = 0.625;
constexpr double kB = 1.5;
constexpr double kAA = kA * kA;
constexpr double kBB = kB * kB;
// What the kernel's values at 0, a and b are multiplied by.
constexpr double kGain0 = 1 / (kAA * kBB);
constexpr double kGainA = 1 / (2 * kAA * (kAA - kBB));
constexpr double kGainB = 1 / (2 * kBB * (kBB - kAA));

HWY_INLINE constexpr double power(double x, int n) {
  return (n > 0 ? x : 1) * (n > 1 ? x : 1) * (n > 2 ? x : 1) * (n > 3 ? x : 1);
}

HWY_INLINE Vector plus(Vector x, double factor, Vector y) {
  return hn::MulAdd(splat(factor), y, x);
}
HWY_INLINE Vector minus(Vector x, double factor, Vector y) {
  return hn::NegMulAdd(splat(factor), y, x);
}

// Each transform along one axis.
struct FromPatch {
  static constexpr int kIn = 6, kOut = 6;
  static HWY_INLINE void apply(const Vector* d, Vector* t) {
    const Vector even_a = minus(d[4], kBB, d[2]), odd_a = minus(d[3], kBB, d[1]);
    const Vector even_b = minus(d[4], kAA, d[2]), odd_b = minus(d[3], kAA, d[1]);
    t[0] = minus(even_a, kAA, minus(d[2], kBB, d[0]));
    t[1] = plus(even_a, kA, odd_a);
    t[2] = minus(even_a, kA, odd_a);
    t[3] = plus(even_b, kB, odd_b);
    t[4] = minus(even_b, kB, odd_b);
    t[5] = minus(minus(d[5], kBB, d[3]), kAA, odd_a);
  }
};

// The values at the points of the polynomial with these coefficients. A kernel's have their gains.
template <int kCount, bool kIsKernel>
struct Evaluate {
  static constexpr int kIn = kCount, kOut = 6;
  static HWY_INLINE void apply(const Vector* g, Vector* t) {
    t[0] = g[0] * splat(kIsKernel ? kGain0 : 1);
    at_pair(g, kA, kIsKernel ? kGainA : 1, t + 1);
    at_pair(g, kB, kIsKernel ? kGainB : 1, t + 3);
    t[5] = g[kCount - 1];
  }

  static HWY_INLINE void at_pair(const Vector* g, double point, double gain, Vector* t) {
    Vector parts[2] = {g[0], g[1]};  // The even powers, and the odd ones over the point.
    UNROLLED for (int i = 2; i < kCount; ++i) parts[i % 2] =
        plus(parts[i % 2], power(point, i / 2 * 2), g[i]);
    t[0] = plus(parts[0] * splat(gain), point * gain, parts[1]);
    t[1] = minus(parts[0] * splat(gain), point * gain, parts[1]);
  }
};

// Its transpose.
template <int kCount, bool kIsKernel>
struct Collect {
  static constexpr int kIn = 6, kOut = kCount;
  static HWY_INLINE void apply(const Vector* t, Vector* g) {
    const Vector at_a[2] = {t[1] + t[2], t[1] - t[2]};
    const Vector at_b[2] = {t[3] + t[4], t[3] - t[4]};
    UNROLLED for (int i = 0; i < kCount; ++i) {
      const double factor_a = power(kA, i) * (kIsKernel ? kGainA : 1);
      const Vector first = i == 0 ? plus(t[0] * splat(kIsKernel ? kGain0 : 1), factor_a, at_a[0])
                           : i == kCount - 1 ? plus(t[5], factor_a, at_a[i % 2])
                                             : at_a[i % 2] * splat(factor_a);
      g[i] = plus(first, power(kB, i) * (kIsKernel ? kGainB : 1), at_b[i % 2]);
    }
  }
};

// Down the columns and then along the lines. `load` and `store` count line by line.
template <class Transform, class Load, class Store>
HWY_INLINE void transform_square(const Load& load, const Store& store) {
  constexpr int kIn = Transform::kIn, kOut = Transform::kOut;
  Vector half[kOut][kIn];
  UNROLLED for (int x = 0; x < kIn; ++x) {
    Vector in[kIn], out[kOut];
    UNROLLED for (int y = 0; y < kIn; ++y) in[y] = load(y * kIn + x);
    Transform::apply(in, out);
    UNROLLED for (int y = 0; y < kOut; ++y) half[y][x] = out[y];
  }
  UNROLLED for (int y = 0; y < kOut; ++y) {
    Vector out[kOut];
    Transform::apply(half[y], out);
    UNROLLED for (int x = 0; x < kOut; ++x) store(y * kOut + x, out[x]);
  }
}

// Not `for_each_vector`: the transforms are too long to gain from unrolling.
template <class Body>
HWY_INLINE void across(int64_t channels, const Body& body) {
  int64_t at = 0;
  for (; at + kLanes <= channels; at += kLanes) body(Lanes<true>{at, kLanes});
  if (at < channels) body(Lanes<false>{at, channels - at});
}

template <class Transform>
void to_points(const Square& square, int64_t channels, Points points) {
  across(channels, [&](auto lanes) HWY_ATTR {
    float* to = points.first + lanes.at;
    transform_square<Transform>([&](int i) HWY_ATTR { return lanes.load(square[i]); },
                                [&](int, Vector x) HWY_ATTR {
                                  hn::StoreU(x, kFloats, to);
                                  to += points.stride;
                                });
  });
}

template <int kSide>
void to_tile(Points points, int64_t channels, const float* bias, const Square& pixels) {
  across(channels, [&](auto lanes) HWY_ATTR {
    const Vector offset = bias == nullptr ? splat(0) : lanes.load(bias);
    transform_square<Collect<kSide, false>>(
        [&](int i) HWY_ATTR { return hn::LoadU(kFloats, points[i] + lanes.at); },
        [&](int i, Vector x) HWY_ATTR { lanes.store(x + offset, pixels[i]); });
  });
}

template <int kSide>
void to_kernel(Points points, int64_t channels, bool accumulate, const Square& taps) {
  across(channels, [&](auto lanes) HWY_ATTR {
    transform_square<Collect<kSide, true>>(
        [&](int i) HWY_ATTR { return hn::LoadU(kFloats, points[i] + lanes.at); },
        [&](int i, Vector x)
            HWY_ATTR { lanes.store(accumulate ? x + lanes.load(taps[i]) : x, taps[i]); });
  });
}

template <int kKernel, int kTile = kWinogradPatch + 1 - kKernel>
constexpr WinogradLoops kLoops{to_points<FromPatch>, to_points<Evaluate<kKernel, true>>,
                               to_tile<kTile>, to_points<Evaluate<kTile, false>>,
                               to_kernel<kKernel>};

const WinogradLoops* winograd_table(int64_t side) { return side == 3 ? &kLoops<3> : &kLoops<5>; }

}  // namespace
}  // namespace onnxtrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxtrain::cpu {

HWY_EXPORT(winograd_table);
const WinogradLoops& winograd_loops(int64_t side) {
  return *HWY_DYNAMIC_DISPATCH(winograd_table)(side);
}

}  // namespace onnxtrain::cpu
#endif
