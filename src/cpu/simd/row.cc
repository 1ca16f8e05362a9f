#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "cpu/simd/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/row.cc"
#include <hwy/foreach_target.h>  // Includes this file again for each instruction set.

#include "cpu/simd/formulas-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxtrain::cpu::HWY_NAMESPACE {
namespace {

// The sum of term(lanes) over a row. Four accumulators hide the latency of addition.
template <class Term>
HWY_INLINE float sum_of(int64_t width, const Term& term) {
  Vector totals[4] = {splat(0), splat(0), splat(0), splat(0)};
  int64_t at = 0;
  for (; at + 4 * kLanes <= width; at += 4 * kLanes) {
    _Pragma("GCC unroll 4") for (int i = 0; i < 4; ++i) {
      totals[i] += term(Lanes<true>{at + i * kLanes, kLanes});
    }
  }
  for (; at + kLanes <= width; at += kLanes) totals[0] += term(Lanes<true>{at, kLanes});
  if (const Lanes<false> rest{at, width - at}; at < width) totals[1] += rest.padded(term(rest), 0);
  return hn::ReduceSum(kFloats, (totals[0] + totals[1]) + (totals[2] + totals[3]));
}

// The greatest of kSign * x, times kSign.
template <int kSign>
float extreme(const float* x, int64_t width) {
  Vector top = splat(-kInfinity);
  Mask any_nan = hn::MaskFalse(kFloats);
  for_each_vector(width, [&](auto lanes) HWY_ATTR {
    const Vector values = lanes.load(x);
    any_nan = hn::Or(any_nan, hn::IsNaN(values));
    top = hn::Max(top, lanes.padded(kSign > 0 ? values : hn::Neg(values), -kInfinity));
  });
  return hn::AllFalse(kFloats, any_nan) ? kSign * hn::ReduceMax(kFloats, top) : NAN;
}

float greatest(const float* x, int64_t width) { return extreme<1>(x, width); }

float sum(const float* x, int64_t width) {
  return sum_of(width, [=](auto lanes) HWY_ATTR { return lanes.load(x); });
}

float product(const float* x, int64_t width) {
  Vector totals = splat(1);
  for_each_vector(width, [&](auto lanes) HWY_ATTR { totals *= lanes.padded(lanes.load(x), 1); });
  std::array<float, kLanes> parts{};
  hn::StoreU(totals, kFloats, parts.data());
  return std::accumulate(parts.begin(), parts.end(), 1.0F, std::multiplies());
}

float sum_of_squares(const float* x, int64_t width) {
  return sum_of(width, [=](auto lanes) HWY_ATTR { return lanes.load(x) * lanes.load(x); });
}

void softmax(const float* x, float* y, int64_t width, bool zero_if_masked) {
  const float top = greatest(x, width);
  const bool masked = zero_if_masked && top == -kInfinity;
  const Vector shift = splat(masked ? 0 : top);
  const float total = sum_of(width, [=](auto lanes) HWY_ATTR {
    const Vector power = exponential(lanes.load(x) - shift);
    lanes.store(power, y);
    return power;
  });
  const Vector scale = splat(masked ? 1 : 1 / total);
  for_each_vector(width, [=](auto lanes) HWY_ATTR { lanes.store(lanes.load(y) * scale, y); });
}

void softmax_grad(const float* y, const float* g, float* dx, int64_t width) {
  const auto times = [](Vector probability, Vector gradient) HWY_ATTR {
    return hn::IfThenZeroElse(gradient == splat(0), probability * gradient);
  };
  const Vector dot = splat(
      sum_of(width, [=](auto lanes) HWY_ATTR { return times(lanes.load(y), lanes.load(g)); }));
  for_each_vector(width, [=](auto lanes) HWY_ATTR {
    lanes.store(times(lanes.load(y), lanes.load(g) - dot), dx);
  });
}

void log_softmax_of_row(const float* x, float* y, int64_t width) {
  const Vector top = splat(greatest(x, width));
  // The greatest element's own 1 stays out of the sum, where it would swamp the small terms.
  size_t ties = 0;
  const float others = sum_of(width, [&](auto lanes) HWY_ATTR {
    const Vector shifted = lanes.padded(lanes.load(x) - top, -kInfinity);
    ties += hn::CountTrue(kFloats, shifted == splat(0));
    return hn::IfThenZeroElse(shifted == splat(0), exponential(shifted));
  });
  const Vector log_total = splat(std::log1p(others + (static_cast<float>(ties) - 1)));
  for_each_vector(width,
                  [=](auto lanes) HWY_ATTR { lanes.store(lanes.load(x) - top - log_total, y); });
}

constexpr int64_t kShortRow = 24;

// The same for up to kLanes short rows, one in each lane.
void log_softmax_of_short_rows(const float* x, float* y, int64_t rows, int64_t width) {
  const auto starts = hn::Min(hn::Iota(kInts, 0), hn::Set(kInts, static_cast<int32_t>(rows - 1))) *
                      hn::Set(kInts, static_cast<int32_t>(width));
  Vector columns[kShortRow];
  Vector top = splat(-kInfinity);
  for (int64_t i = 0; i < width; ++i) {
    columns[i] = hn::GatherIndex(kFloats, x + i, starts);
    top = maximum_formula(top, columns[i]);
  }
  Vector others = splat(0);
  Vector ties = splat(-1);
  for (int64_t i = 0; i < width; ++i) {
    columns[i] -= top;
    ties += hn::IfThenElseZero(columns[i] == splat(0), splat(1));
    others += hn::IfThenZeroElse(columns[i] == splat(0), exponential(columns[i]));
  }
  const Vector log_total = LogarithmOfOnePlus(others + ties);
  HWY_ALIGN float results[kShortRow][kLanes];
  for (int64_t i = 0; i < width; ++i) hn::Store(columns[i] - log_total, kFloats, results[i]);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < width; ++i) *y++ = results[i][row];
  }
}

void log_softmax(const float* x, float* y, int64_t rows, int64_t width) {
  const int64_t together = width <= kShortRow ? kLanes : 1;
  for (int64_t row = 0; row < rows; row += together, x += together * width, y += together * width) {
    if (together == 1) {
      log_softmax_of_row(x, y, width);
    } else {
      log_softmax_of_short_rows(x, y, std::min(together, rows - row), width);
    }
  }
}

void layer_norm(NormRow row, const float* bias, float epsilon, float* y, float* mean,
                float* inverse_deviation) {
  const auto width = static_cast<float>(row.width);
  *mean = sum(row.x, row.width) / width;
  const Vector center = splat(*mean);
  const float squares = sum_of(row.width, [=](auto lanes) HWY_ATTR {
    const Vector centered = lanes.load(row.x) - center;
    return centered * centered;
  });
  *inverse_deviation = 1 / std::sqrt(squares / width + epsilon);
  const Vector gain = splat(*inverse_deviation);
  for_each_vector(row.width, [=](auto lanes) HWY_ATTR {
    const Vector normalized = (lanes.load(row.x) - center) * gain;
    lanes.store(hn::MulAdd(normalized, lanes.load(row.scale), lanes.load(bias)), y);
  });
}

void layer_norm_grad(NormRow row, const float* g, float mean, float inverse_deviation, float* dx,
                     float* dscale, float* dbias) {
  const Vector center = splat(mean);
  const Vector gain = splat(inverse_deviation);
  Vector total = splat(0);
  Vector along_output = splat(0);
  // Lanes past the end load a zero gradient, and so add nothing.
  for_each_vector(row.width, [&](auto lanes) HWY_ATTR {
    const Vector gradient = lanes.load(g);
    const Vector scale = lanes.load(row.scale);
    const Vector product = gradient * ((lanes.load(row.x) - center) * gain);
    total = hn::MulAdd(gradient, scale, total);
    along_output = hn::MulAdd(product, scale, along_output);
    lanes.store(lanes.load(dscale) + product, dscale);
    lanes.store(lanes.load(dbias) + gradient, dbias);
  });
  const auto width = static_cast<float>(row.width);
  const Vector offset = splat(hn::ReduceSum(kFloats, total) / width);
  const Vector slope = splat(hn::ReduceSum(kFloats, along_output) / width * inverse_deviation);
  for_each_vector(row.width, [=](auto lanes) HWY_ATTR {
    const Vector scaled = hn::MulSub(lanes.load(g), lanes.load(row.scale), offset);
    lanes.store(hn::NegMulAdd(lanes.load(row.x) - center, slope, scaled) * gain, dx);
  });
}

void rms_norm(NormRow row, float epsilon, float* y, float* gain) {
  *gain = 1 / std::sqrt(sum_of_squares(row.x, row.width) / static_cast<float>(row.width) + epsilon);
  const Vector factor = splat(*gain);
  for_each_vector(row.width, [=](auto lanes) HWY_ATTR {
    lanes.store(lanes.load(row.x) * factor * lanes.load(row.scale), y);
  });
}

void rms_norm_grad(NormRow row, const float* g, float gain, float* dx, float* dscale) {
  const Vector factor = splat(gain);
  const float along_output = sum_of(row.width, [=](auto lanes) HWY_ATTR {
    const Vector product = lanes.load(g) * (lanes.load(row.x) * factor);
    lanes.store(lanes.load(dscale) + product, dscale);
    return product * lanes.load(row.scale);
  });
  const Vector slope = splat(along_output / static_cast<float>(row.width) * gain);
  for_each_vector(row.width, [=](auto lanes) HWY_ATTR {
    const Vector scaled = lanes.load(g) * lanes.load(row.scale);
    lanes.store(hn::NegMulAdd(lanes.load(row.x), slope, scaled) * factor, dx);
  });
}

// Sums a few rows at a time in registers, which also keeps the rounding error of long sums low.
void column_sums(const Columns& given, const float* g, float* sums, float* products) {
  constexpr int64_t kRowsAtOnce = 8;
  const Columns c = given;  // A copy, which the stores cannot alias.
  for (int64_t first = 0; first < c.rows; first += kRowsAtOnce) {
    const int64_t last = std::min(c.rows, first + kRowsAtOnce);
    for_each_vector(c.width, [=](auto lanes) HWY_ATTR {
      const Vector center = lanes.load(c.center);
      Vector total = splat(0);
      Vector product = splat(0);
      for (int64_t row = first; row < last; ++row) {
        const Vector centered = lanes.load(c.x + row * c.stride) - center;
        const Vector factor = g == nullptr ? centered : lanes.load(g + row * c.stride);
        total += factor;
        product = hn::MulAdd(factor, centered, product);
      }
      lanes.store(lanes.load(sums) + total, sums);
      lanes.store(lanes.load(products) + product, products);
    });
  }
}

void column_affine(const Columns& given, const float* slope, const float* offset, const float* g,
                   const float* gain, float* y) {
  const Columns c = given;
  for (int64_t at = 0; at < c.rows * c.stride; at += c.stride) {
    for_each_vector(c.width, [=](auto lanes) HWY_ATTR {
      const Vector centered = lanes.load(c.x + at) - lanes.load(c.center);
      const Vector line = hn::MulAdd(centered, lanes.load(slope), lanes.load(offset));
      lanes.store(g == nullptr ? line : hn::MulAdd(lanes.load(g + at), lanes.load(gain), line),
                  y + at);
    });
  }
}

void max_of_pixels(const float* image, const int32_t* pixels, int64_t count, int64_t channels,
                   float* y, int32_t* winners) {
  for_each_vector(channels, [=](auto lanes) HWY_ATTR {
    Vector top = splat(-kInfinity);
    auto winner = hn::Set(kInts, count > 0 ? pixels[0] : 0);
    for (int64_t i = 0; i < count; ++i) {
      const Vector x = lanes.load(image + pixels[i] * channels);
      const Mask wins = hn::Or(x > top, hn::IsNaN(x));
      top = hn::IfThenElse(wins, x, top);
      winner = hn::IfThenElse(hn::RebindMask(kInts, wins), hn::Set(kInts, pixels[i]), winner);
    }
    lanes.store(top, y);
    lanes.store(winner, kInts, winners);
  });
}

const RowLoops* row_table() {
  static constexpr RowLoops kLoops{sum,         product,         sum_of_squares, greatest,
                                   extreme<-1>, softmax,         softmax_grad,   log_softmax,
                                   layer_norm,  layer_norm_grad, rms_norm,       rms_norm_grad,
                                   column_sums, column_affine,   max_of_pixels};
  return &kLoops;
}

}  // namespace
}  // namespace onnxtrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxtrain::cpu {

HWY_EXPORT(row_table);
const RowLoops& row_loops() { return *HWY_DYNAMIC_DISPATCH(row_table)(); }

}  // namespace onnxtrain::cpu
#endif
