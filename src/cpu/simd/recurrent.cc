#include "cpu/simd/recurrent.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/recurrent.cc"
#include <hwy/foreach_target.h>  // Includes this file again for each instruction set.

#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxtrain::cpu::HWY_NAMESPACE {
namespace {

using enum ops::CellArray;
using ops::CellFormula;

#define CELL_INLINE HWY_INLINE
#include "ops/cell_formulas.inc"

// A few lanes of a row, as the formulas see them.
template <bool kWhole>
struct Step {
  const CellRow& row;
  Lanes<kWhole> lanes;

  HWY_INLINE Vector get(ops::CellArray array, int slot) const {
    return lanes.load(row.arrays[array] + slot * row.width);
  }
  HWY_INLINE void set(ops::CellArray array, int slot, Vector x) const {
    lanes.store(x, row.arrays[array] + slot * row.width);
  }
  HWY_INLINE void add(ops::CellArray array, int slot, Vector x) const {
    set(array, slot, get(array, slot) + x);
  }

  static HWY_INLINE Vector gate(Vector x) {
    return splat(1) / (splat(1) + exponential(hn::Neg(x)));
  }
  static HWY_INLINE Vector candidate(Vector x) { return hyperbolic_tangent(x); }
  static HWY_INLINE Vector squash(Vector x) { return hyperbolic_tangent(x); }
  static HWY_INLINE Vector rectify(Vector x) { return hn::IfThenZeroElse(x < splat(0), x); }
  static HWY_INLINE Vector where_positive(Vector y, Vector g) {
    return hn::IfThenElseZero(y > splat(0), g);
  }
  static HWY_INLINE Vector forget(Vector x, Vector /*input*/) { return gate(x); }
  static HWY_INLINE Vector peek(Vector x, int /*gate*/, Vector /*memory*/) { return x; }
};

template <bool kForward, bool kWhole>
HWY_INLINE void apply(CellFormula formula, const Step<kWhole>& step) {
  kForward ? cell_forward(step, formula) : cell_backward(step, formula);
}

// Not `for_each_vector`: the formulas are too long to gain from unrolling.
template <bool kForward>
void sweep(CellFormula formula, const CellRow& given) {
  const CellRow row = given;  // A copy, which the stores cannot alias.
  int64_t at = 0;
  for (; at + kLanes <= row.width; at += kLanes)
    apply<kForward, true>(formula, {row, {at, kLanes}});
  if (at < row.width) apply<kForward, false>(formula, {row, {at, row.width - at}});
}

const CellLoops* cell_table() {
  static constexpr CellLoops kLoops{sweep<true>, sweep<false>};
  return &kLoops;
}

}  // namespace
}  // namespace onnxtrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxtrain::cpu {

HWY_EXPORT(cell_table);
const CellLoops& cell_loops() { return *HWY_DYNAMIC_DISPATCH(cell_table)(); }

}  // namespace onnxtrain::cpu
#endif
