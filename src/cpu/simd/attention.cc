#include "cpu/simd/attention.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/attention.cc"
#include <hwy/foreach_target.h>  // Includes this file again for each instruction set.

#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxtrain::cpu::HWY_NAMESPACE {
namespace {

int64_t visible_width(const float* bias, int64_t width) {
  while (width >= kLanes &&
         hn::AllTrue(kFloats, hn::LoadU(kFloats, bias + width - kLanes) == splat(-kInfinity))) {
    width -= kLanes;
  }
  while (width > 0 && bias[width - 1] == -kInfinity) --width;
  return width;
}

void scale(float* x, float factor, int64_t count) {
  for_each_vector(count,
                  [=](auto lanes) HWY_ATTR { lanes.store(lanes.load(x) * splat(factor), x); });
}

float dot(const float* a, const float* b, int64_t count) {
  Vector total = splat(0);
  for_each_vector(
      count, [&](auto lanes) HWY_ATTR { total = hn::MulAdd(lanes.load(a), lanes.load(b), total); });
  return hn::ReduceSum(kFloats, total);
}

float add_bias(float* scores, const float* bias, int64_t width) {
  Vector top = splat(-kInfinity);
  for_each_vector(width, [&](auto lanes) HWY_ATTR {
    const Vector sum = lanes.load(scores) + lanes.load(bias);
    lanes.store(sum, scores);
    top = hn::Max(top, lanes.padded(sum, -kInfinity));
  });
  return hn::ReduceMax(kFloats, top);
}

// Calls body(lanes, which are dropped). It is a sweep of its own, since the draws and an
// exponential together need more than 16 registers.
template <class Body>
HWY_INLINE void with_dropout(ScoreRow row, const Body& body) {
  auto positions = hn::Iota(kWords, 0) + word(row.position);
  for_each_vector(row.width, [&](auto lanes) HWY_ATTR {
    body(lanes, uniform_lanes(row.key, positions) < splat(row.dropout_rate));
    positions = positions + word(kLanes);
  });
}

float exponentiate(ScoreRow row, float shift) {
  float* x = row.scores;
  Vector total = splat(0);
  for_each_vector(row.width, [&total, x, shift](auto lanes) HWY_ATTR {
    const Vector power = exponential(lanes.load(x) - splat(shift));
    total += lanes.padded(power, 0);
    lanes.store(power, x);
  });
  if (row.dropout_rate > 0) {
    with_dropout(row, [x](auto lanes, Mask dropped)
                          HWY_ATTR { lanes.store(hn::IfThenZeroElse(dropped, lanes.load(x)), x); });
  }
  return hn::ReduceSum(kFloats, total);
}

void differentiate(ScoreRow row, const float* bias, RowTotals totals, float* gradient) {
  float* x = row.scores;
  for_each_vector(row.width, [x, bias, shift = totals.shift](auto lanes) HWY_ATTR {
    lanes.store(exponential(lanes.load(x) + lanes.load(bias) - splat(shift)), x);
  });
  const Vector gain = splat(totals.inverse_total * totals.dropout_gain);
  const Vector offset = splat(totals.inverse_total * totals.along_output);
  const auto finish = [=](auto lanes, Mask dropped) HWY_ATTR {
    const Vector power = lanes.load(x);
    const Vector weight = hn::IfThenZeroElse(dropped, power * gain);
    lanes.store(hn::MulSub(weight, lanes.load(gradient), power * offset), gradient);
    lanes.store(weight, x);
  };
  if (row.dropout_rate > 0) return with_dropout(row, finish);
  for_each_vector(row.width, [=](auto lanes) HWY_ATTR { finish(lanes, hn::MaskFalse(kFloats)); });
}

const AttentionLoops* attention_table() {
  static constexpr AttentionLoops kLoops{visible_width, scale,        dot,
                                         add_bias,      exponentiate, differentiate};
  return &kLoops;
}

}  // namespace
}  // namespace onnxtrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxtrain::cpu {

HWY_EXPORT(attention_table);
const AttentionLoops& attention_loops() { return *HWY_DYNAMIC_DISPATCH(attention_table)(); }

}  // namespace onnxtrain::cpu
#endif
