#include "cpu/simd/chain.h"

#include "ops/elementwise.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/chain.cc"
#include <hwy/foreach_target.h>  // Includes this file again for each instruction set.

#include "cpu/simd/formulas-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxtrain::cpu::HWY_NAMESPACE {
namespace {

using enum ChainStep::Move;
using enum ChainStep::Form;

// The ops of a few instructions, for which loads and stores would cost more than the arithmetic.
#define CHAINED_OPS(UNARY, BINARY) \
  UNARY(Neg, neg)                  \
  UNARY(Abs, abs)                  \
  UNARY(Sqrt, sqrt)                \
  UNARY(Relu, relu)                \
  BINARY(Add, add)                 \
  BINARY(Sub, sub)                 \
  BINARY(Mul, mul)                 \
  BINARY(Div, div)                 \
  BINARY(Maximum, maximum)         \
  BINARY(Minimum, minimum)         \
  BINARY(CappedRelu, capped_relu)  \
  BINARY(WherePositive, where_positive)

#define NUMBER(Name, name) k##Name##Number,
enum OpNumber : uint8_t { CHAINED_OPS(NUMBER, NUMBER) };
#undef NUMBER

constexpr uint8_t action_of(OpNumber op) { return kMoveCount + op * uint8_t{kFormCount}; }

std::optional<uint8_t> action_for(const Op& op) {
#define FIND(Name, name) \
  if (&op == &ops::k##Name) return action_of(k##Name##Number);
  CHAINED_OPS(FIND, FIND)
#undef FIND
  return std::nullopt;
}

// Unrolling keeps the strip in registers.
#define EACH_VECTOR _Pragma("GCC unroll 16") for (int i = 0; i < kVectors; ++i)
#define CASE(action, result)       \
  case action:                     \
    EACH_VECTOR strip[i] = result; \
    break;
#define UNARY_CASES(Name, name) CASE(action_of(k##Name##Number), name##_formula(strip[i], strip[i]))
#define BINARY_CASES(Name, name)                                                    \
  CASE(action_of(k##Name##Number) + kRight, name##_formula(strip[i], LOADED))       \
  CASE(action_of(k##Name##Number) + kRightScalar, name##_formula(strip[i], SCALAR)) \
  CASE(action_of(k##Name##Number) + kLeft, name##_formula(LOADED, strip[i]))        \
  CASE(action_of(k##Name##Number) + kLeftScalar, name##_formula(SCALAR, strip[i]))
#define LOADED lanes.load(part + i * kLanes)
#define SCALAR hn::Set(kFloats, *array)

template <int kVectors, bool kWhole>
HWY_INLINE void run_strip(std::span<const ChainStep> steps, std::byte* const* arrays, int64_t at,
                          Lanes<kWhole> lanes) {
  Vector strip[kVectors];
  EACH_VECTOR strip[i] = splat(0);
  for (const ChainStep step : steps) {
    auto* array = reinterpret_cast<float*>(arrays[step.array]);
    float* part = array + at;
    switch (step.action) {
      CASE(kLoad, LOADED)
      CASE(kLoadScalar, SCALAR)
      CHAINED_OPS(UNARY_CASES, BINARY_CASES)
      case kStore:
        EACH_VECTOR lanes.store(strip[i], part + i * kLanes);
        break;
      case kAddTo:
        EACH_VECTOR lanes.store(LOADED + strip[i], part + i * kLanes);
        break;
      default:
        HWY_UNREACHABLE;
    }
  }
}

// Takes what strips of this width can, and leaves the rest to narrower ones.
template <int kVectors>
HWY_NOINLINE void run_from(std::span<const ChainStep> steps, std::byte* const* arrays, int64_t at,
                           int64_t count, Lookahead* ahead) {
  for (; at + kVectors * kLanes <= count; at += kVectors * kLanes) {
    if (ahead != nullptr) ahead->advance(std::ssize(steps) * kVectors * 3 / 2);
    run_strip<kVectors>(steps, arrays, at, Lanes<true>{0, kLanes});
  }
  if (at == count) return;
  if constexpr (kVectors > 1) {
    run_from<kVectors / 2>(steps, arrays, at, count, ahead);
  } else {
    run_strip<1>(steps, arrays, at, Lanes<false>{0, count - at});
  }
}

void run(std::span<const ChainStep> steps, std::byte* const* arrays, int64_t count,
         Lookahead* ahead) {
  run_from<HWY_REGISTERS / 2>(steps, arrays, 0, count, ahead);
}

const ChainLoops* chain_table() {
  static constexpr ChainLoops kLoops{action_for, run};
  return &kLoops;
}

}  // namespace
}  // namespace onnxtrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxtrain::cpu {

HWY_EXPORT(chain_table);
const ChainLoops& chain_loops() { return *HWY_DYNAMIC_DISPATCH(chain_table)(); }

}  // namespace onnxtrain::cpu
#endif
