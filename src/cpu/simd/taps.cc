#include "cpu/simd/taps.h"

#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/taps.cc"
#include <hwy/foreach_target.h>  // Includes this file again for each instruction set.

#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxtrain::cpu::HWY_NAMESPACE {
namespace {

// Unrolling keeps the accumulators in registers.
#define UNROLLED _Pragma("GCC unroll 8")

// Calls body(tag, column) across a row. What whole vectors leave goes by fours and then singly,
// since partial loads and stores would dominate for an image of a few channels.
template <class Body>
HWY_INLINE void across_row(int64_t width, const Body& body) {
  int64_t at = 0;
  for (; at + kLanes <= width; at += kLanes) body(kFloats, at);
  if constexpr (kLanes > 4) {
    for (; at + 4 <= width; at += 4) body(hn::CappedTag<float, 4>(), at);
  }
  for (; at < width; ++at) body(hn::CappedTag<float, 1>(), at);
}

// Calls body(count), as a constant if it is among `kCommon`, so that loops over it unroll.
template <int64_t... kCommon, class Body>
HWY_INLINE void with_count(int64_t count, const Body& body) {
  const bool common =
      ((count == kCommon && (body(std::integral_constant<int64_t, kCommon>()), true)) || ...);
  if (!common) body(count);
}

// For grey and colour images, the loops across a row would cost more than the arithmetic.
template <class Body>
HWY_INLINE void with_width(int64_t width, const Body& body) {
  with_count<1, 3>(width, body);
}

template <class Taps, class Width>
void blend_rows(const BlendRows b, Taps taps, Width width, const float* table, const float* weights,
                float* HWY_RESTRICT y) {
  for (int64_t row = b.first; row < b.last; ++row) {
    across_row(width, [=](auto tag, int64_t at) HWY_ATTR {
      auto total = hn::Zero(tag);
      for (int64_t tap = 0, i = row; tap < taps; ++tap, i += b.rows) {
        total = hn::MulAdd(hn::Set(tag, weights[i]),
                           hn::LoadU(tag, table + b.places[i] * width + at), total);
      }
      hn::StoreU(total, tag, y + row * width + at);
    });
  }
}

void blend(const BlendRows& b, const float* table, const float* weights, float* y) {
  with_width(b.width, [&](auto width) HWY_ATTR {
    with_count<2, 4>(b.taps,
                     [&](auto taps) HWY_ATTR { blend_rows(b, taps, width, table, weights, y); });
  });
}

void spread_rows(const BlendRows& given, const float* y, const float* weights, int64_t first,
                 int64_t last, float* table) {
  with_width(given.width, [=](auto width) HWY_ATTR {
    const BlendRows b = given;  // A copy, which the stores cannot alias.
    for (int64_t row = b.first; row < b.last; ++row) {
      for (int64_t tap = 0, i = row; tap < b.taps; ++tap, i += b.rows) {
        if (b.places[i] < first || b.places[i] >= last) continue;
        float* to = table + b.places[i] * width;
        across_row(width, [=, weight = weights[i]](auto tag, int64_t at) HWY_ATTR {
          const auto term = hn::LoadU(tag, y + row * width + at);
          hn::StoreU(hn::MulAdd(hn::Set(tag, weight), term, hn::LoadU(tag, to + at)), tag, to + at);
        });
      }
    }
  });
}

bool reaches(const BlendRows& b, int64_t first, int64_t last) {
  constexpr hn::ScalableTag<int64_t> kPlaces;
  for (int64_t tap = 0; tap < b.taps; ++tap) {
    for (int64_t row = b.first; row < b.last; row += kLanes / 2) {
      const auto places =
          hn::LoadNOr(hn::Set(kPlaces, last), kPlaces, b.places + tap * b.rows + row, b.last - row);
      if (!hn::AllFalse(
              kPlaces, hn::And(places >= hn::Set(kPlaces, first), places < hn::Set(kPlaces, last))))
        return true;
    }
  }
  return false;
}

// Neighbouring rows mostly fall in one image, so a task skips the others' rows a block at a time.
void spread(const BlendRows& given, const float* y, const float* weights, int64_t first,
            int64_t last, float* table) {
  constexpr int64_t kBlockRows = 256;
  for (BlendRows block = given; block.first < given.last; block.first = block.last) {
    block.last = std::min(given.last, block.first + kBlockRows);
    if (reaches(block, first, last)) spread_rows(block, y, weights, first, last, table);
  }
}

HWY_INLINE float dot(const float* a, const float* b, int64_t width) {
  int64_t at = 0;
  Vector totals = splat(0);
  for (; at + kLanes <= width; at += kLanes)
    totals = hn::MulAdd(hn::LoadU(kFloats, a + at), hn::LoadU(kFloats, b + at), totals);
  float total = at > 0 ? hn::ReduceSum(kFloats, totals) : 0;
  for (; at < width; ++at) total += a[at] * b[at];
  return total;
}

void correlate(const BlendRows& b, const float* table, const float* y, float* weights) {
  with_width(b.width, [=](auto width) HWY_ATTR {
    for (int64_t row = b.first; row < b.last; ++row) {
      for (int64_t tap = 0, i = row; tap < b.taps; ++tap, i += b.rows) {
        weights[i] += dot(table + b.places[i] * width, y + row * width, width);
      }
    }
  });
}

// Calls body(count, first pixel) for blocks of 8, 4, 2 and 1 pixels. A block shares each load of
// a weight, and has enough sums to hide the latency of a multiply-add.
template <int kPixels = 8, class Body>
HWY_INLINE void for_each_pixel_block(int64_t first, int64_t last, const Body& body) {
  for (; first + kPixels <= last; first += kPixels)
    body(std::integral_constant<int, kPixels>(), first);
  if constexpr (kPixels > 1) for_each_pixel_block<kPixels / 2>(first, last, body);
}

template <int kPixels>
void depthwise_block(const TapRun& given, const float* x, const float* weights, const float* bias,
                     float* y) {
  const TapRun run = given;
  across_row(run.channels, [=](auto tag, int64_t at) HWY_ATTR {
    if (run.ahead != nullptr) run.ahead->advance(kPixels * run.taps * 3 / 2);
    hn::Vec<decltype(tag)> sums[kPixels];
    const auto start = bias == nullptr ? hn::Zero(tag) : hn::LoadU(tag, bias + at);
    UNROLLED for (int i = 0; i < kPixels; ++i) sums[i] = start;
    for (int64_t tap = 0; tap < run.taps; ++tap) {
      const auto weight = weights == nullptr
                              ? hn::Set(tag, 1)
                              : hn::LoadU(tag, weights + run.weight_offsets[tap] + at);
      const float* from = x + run.x_offsets[tap] + at;
      UNROLLED for (int i = 0; i < kPixels; ++i) {
        sums[i] = hn::MulAdd(hn::LoadU(tag, from + i * run.x_step), weight, sums[i]);
      }
    }
    UNROLLED for (int i = 0; i < kPixels; ++i) hn::StoreU(sums[i], tag, y + i * run.y_step + at);
  });
}

void depthwise(const TapRun& run, const float* x, const float* weights, const float* bias,
               float* y) {
  for_each_pixel_block(0, run.pixels, [&](auto count, int64_t first) HWY_ATTR {
    depthwise_block<count>(run, x + first * run.x_step, weights, bias, y + first * run.y_step);
  });
}

template <int kPixels>
void weight_grad_block(const TapRun& given, const float* x, const float* y, float* weights) {
  const TapRun run = given;
  across_row(run.channels, [=](auto tag, int64_t at) HWY_ATTR {
    if (run.ahead != nullptr) run.ahead->advance(kPixels * run.taps * 3 / 2);
    hn::Vec<decltype(tag)> factors[kPixels];
    UNROLLED for (int i = 0; i < kPixels; ++i) factors[i] = hn::LoadU(tag, y + i * run.y_step + at);
    for (int64_t tap = 0; tap < run.taps; ++tap) {
      const float* from = x + run.x_offsets[tap] + at;
      auto sum = hn::Zero(tag);
      UNROLLED for (int i = 0; i < kPixels; ++i) {
        sum = hn::MulAdd(hn::LoadU(tag, from + i * run.x_step), factors[i], sum);
      }
      float* to = weights + run.weight_offsets[tap] + at;
      hn::StoreU(hn::LoadU(tag, to) + sum, tag, to);
    }
  });
}

void depthwise_weight_grad(const TapRun& run, const float* x, const float* y, float* weights) {
  for_each_pixel_block(0, run.pixels, [&](auto count, int64_t first) HWY_ATTR {
    weight_grad_block<count>(run, x + first * run.x_step, y + first * run.y_step, weights);
  });
}

const TapLoops* tap_table() {
  static constexpr TapLoops kLoops{blend, spread, correlate, depthwise, depthwise_weight_grad};
  return &kLoops;
}

}  // namespace
}  // namespace onnxtrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxtrain::cpu {

HWY_EXPORT(tap_table);
const TapLoops& tap_loops() { return *HWY_DYNAMIC_DISPATCH(tap_table)(); }

}  // namespace onnxtrain::cpu
#endif
