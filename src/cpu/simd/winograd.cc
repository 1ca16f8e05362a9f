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

HWY_INLINE Vector plus(Vector x, double factor, Vector y) { return hn::MulAdd(splat(factor), y, x); }
HWY_INLINE Vector minus(Vector x, double factor, Vector y) { return hn::NegMulAdd(splat(factor), y, x); }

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

struct FromKernel {
  static constexpr int kIn = 3, kOut = 6;
  static HWY_INLINE void apply(const Vector* g, Vector* t) {
    const Vector even_a = plus(g[0], kAA, g[2]) * splat(kGainA);
    const Vector even_b = plus(g[0], kBB, g[2]) * splat(kGainB);
    t[0] = g[0] * splat(kGain0);
    t[1] = plus(even_a, kA * kGainA, g[1]);
    t[2] = minus(even_a, kA * kGainA, g[1]);
    t[3] = plus(even_b, kB * kGainB, g[1]);
    t[4] = minus(even_b, kB * kGainB, g[1]);
    t[5] = g[2];
  }
};

struct ToTile {
  static constexpr int kIn = 6, kOut = 4;
  static HWY_INLINE void apply(const Vector* m, Vector* y) {
    const Vector sum_a = m[1] + m[2], gap_a = m[1] - m[2];
    const Vector sum_b = m[3] + m[4], gap_b = m[3] - m[4];
    y[0] = m[0] + sum_a + sum_b;
    y[1] = plus(gap_a * splat(kA), kB, gap_b);
    y[2] = plus(sum_a * splat(kAA), kBB, sum_b);
    y[3] = plus(plus(m[5], kAA * kA, gap_a), kBB * kB, gap_b);
  }
};

struct FromTile {
  static constexpr int kIn = 4, kOut = 6;
  static HWY_INLINE void apply(const Vector* y, Vector* m) {
    const Vector even_a = plus(y[0], kAA, y[2]), odd_a = plus(y[1], kAA, y[3]);
    const Vector even_b = plus(y[0], kBB, y[2]), odd_b = plus(y[1], kBB, y[3]);
    m[0] = y[0];
    m[1] = plus(even_a, kA, odd_a);
    m[2] = minus(even_a, kA, odd_a);
    m[3] = plus(even_b, kB, odd_b);
    m[4] = minus(even_b, kB, odd_b);
    m[5] = y[3];
  }
};

struct ToKernel {
  static constexpr int kIn = 6, kOut = 3;
  static HWY_INLINE void apply(const Vector* t, Vector* g) {
    const Vector sum_a = t[1] + t[2], sum_b = t[3] + t[4];
    g[0] = plus(plus(t[0] * splat(kGain0), kGainA, sum_a), kGainB, sum_b);
    g[1] = plus((t[1] - t[2]) * splat(kA * kGainA), kB * kGainB, t[3] - t[4]);
    g[2] = plus(plus(t[5], kAA * kGainA, sum_a), kBB * kGainB, sum_b);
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

void to_tile(Points points, int64_t channels, const float* bias, const Square& pixels) {
  across(channels, [&](auto lanes) HWY_ATTR {
    const Vector offset = bias == nullptr ? splat(0) : lanes.load(bias);
    transform_square<ToTile>([&](int i) HWY_ATTR { return hn::LoadU(kFloats, points[i] + lanes.at); },
                             [&](int i, Vector x) HWY_ATTR { lanes.store(x + offset, pixels[i]); });
  });
}

void to_kernel(Points points, int64_t channels, bool accumulate, const Square& taps) {
  across(channels, [&](auto lanes) HWY_ATTR {
    transform_square<ToKernel>([&](int i) HWY_ATTR { return hn::LoadU(kFloats, points[i] + lanes.at); },
                               [&](int i, Vector x) HWY_ATTR {
                                 lanes.store(accumulate ? x + lanes.load(taps[i]) : x, taps[i]);
                               });
  });
}

const WinogradLoops* winograd_table() {
  static constexpr WinogradLoops kLoops{to_points<FromPatch>, to_points<FromKernel>, to_tile, to_points<FromTile>, to_kernel};
  return &kLoops;
}

}  // namespace
}  // namespace onnxtrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxtrain::cpu {

HWY_EXPORT(winograd_table);
const WinogradLoops& winograd_loops() { return *HWY_DYNAMIC_DISPATCH(winograd_table)(); }

}  // namespace onnxtrain::cpu
#endif
