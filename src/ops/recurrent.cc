#include "ops/recurrent.h"

#include <array>
#include <cmath>
#include <ranges>

#include "ops/checks.h"
#include "ops/matmul.h"
#include "ops/movement.h"

namespace onnxtrain::ops {
namespace {

#define CELL_INLINE
#include "ops/cell_formulas.inc"

const CellLayout& layout_in(const Attrs& attrs) {
  return layout_of(static_cast<Cell>(attrs.ints[0]));
}

Value stack_steps(Graph& graph, const Values& steps, const Type& type) {
  return steps.empty() ? broadcast(scalar(graph, 0, type.dtype), type.shape) : stack(steps, 0);
}

// The rows of the weights or the bias that make a stage's gates.
Value gates_of(Value x, int64_t axis, const CellStage& stage, Dim width) {
  return slice_axis(x, axis, width * stage.first_gate, width * stage.gates);
}

// One step for the whole batch, as the formulas see it.
class Step {
 public:
  Step(Dim width, const CellVariant& variant) : width_(width), variant_(variant) {}

  Value get(CellArray array, int64_t slot) const { return slots_[array][slot]; }
  void set(CellArray array, int64_t slot, Value x) { slots_[array][slot] = x; }
  void add(CellArray array, int64_t slot, Value x) {
    set(array, slot, get(array, slot) ? get(array, slot) + x : x);
  }

  void split(CellArray array, Value matrix, int64_t slots, int64_t first = 0) {
    for (int64_t i = 0; i < slots; ++i) {
      set(array, first + i, slice_axis(matrix, 1, width_ * i, width_));
    }
  }
  Value join(CellArray array, int64_t slots, int64_t first = 0) const {
    const auto begin = slots_[array].begin() + first;
    return concat(Values(begin, begin + slots), 1);
  }

  Value gate(Value x) const { return variant_.gate(x); }
  Value candidate(Value x) const { return variant_.candidate(x); }
  Value squash(Value x) const { return variant_.squash(x); }
  static Value rectify(Value x) { return relu(x); }
  static Value where_positive(Value y, Value g) { return ops::where_positive(y, g); }
  Value forget(Value x, Value input) const { return variant_.couples_forget ? 1 - input : gate(x); }
  Value peek(Value x, int64_t gate, Value memory) const {
    return variant_.peepholes ? x + slice_axis(variant_.peepholes, 0, gate, 1) * memory : x;
  }

 private:
  Dim width_;
  const CellVariant& variant_;
  std::array<std::array<Value, 4>, kCellArrays> slots_;
};

Types infer_recurrence(const Values& inputs, const Attrs& attrs) {
  const CellLayout& layout = layout_in(attrs);
  require_float(inputs[0]);
  const DType dtype = common_dtype({inputs[0], inputs[1], inputs[3], inputs[4]});
  const Dim steps = inputs[0].dim(0);
  const Dim batch = inputs[0].dim(1);
  const Dim width = inputs[1].dim(-1);
  require_shape(inputs[0], {steps, batch, width * layout.gates}, "gate inputs");
  require_shape(inputs[1], {width * layout.gates, width}, "recurrent weights");
  require_shape(inputs[2], {steps, batch}, "a mask of steps");
  require_shape(inputs[3], {width * layout.gates}, "a recurrent bias");
  require_shape(inputs[4], {batch, width * layout.states}, "an initial state");
  return {{dtype, {steps + 1, batch, width * layout.states}},
          {dtype, {steps, batch, width * layout.saved}}};
}

Types infer_recurrence_grad(const Values& inputs, const Attrs& attrs) {
  const Value states = inputs[3];
  const Type gates{states.dtype(), {inputs[4].dim(0), states.dim(1), inputs[1].dim(0)}};
  Types types{{states.dtype(), {states.dim(1), states.dim(2)}}, gates};
  if (layout_in(attrs).scales_product) types.push_back(gates);
  return types;
}

Values unroll(const Values& inputs, const Attrs& attrs, const CellVariant& variant) {
  const Types types = infer_recurrence(inputs, attrs);
  const CellLayout& layout = layout_in(attrs);
  const Dim width = inputs[1].dim(1);
  const Values given = unstack(inputs[0], 0);
  const Values active = unstack(unsqueeze(inputs[2], -1), 0);
  Values states{inputs[4]};
  Values saved;
  for (size_t t = 0; t < given.size(); ++t) {
    Step step(width, variant);
    step.split(kGiven, given[t], layout.gates);
    step.split(kBefore, states[t], layout.states);
    for (const CellStage& stage : layout.stages) {
      const Value weights = swap_last_axes(gates_of(inputs[1], 0, stage, width));
      const Value product = matmul(step.get(stage.operand, stage.slot), weights);
      step.split(kProduct, product + gates_of(inputs[3], 0, stage, width), stage.gates,
                 stage.first_gate);
      cell_forward(step, stage.formula);
    }
    states.push_back(where(active[t], step.join(kAfter, layout.states), states[t]));
    saved.push_back(step.join(kSaved, layout.saved));
  }
  return {stack(states, 0), stack_steps(inputs[0].graph(), saved, types[1])};
}

Values unroll_backward(const Values& inputs, const Attrs& attrs) {
  const Types types = infer_recurrence_grad(inputs, attrs);
  const CellLayout& layout = layout_in(attrs);
  const CellArray product_grad = layout.scales_product ? kProductGrad : kGivenGrad;
  const Dim width = inputs[1].dim(1);
  const Values active = unstack(unsqueeze(inputs[2], -1), 0);
  const Values states = unstack(inputs[3], 0);
  const Values saved = unstack(inputs[4], 0);
  const CellVariant usual;
  Values state_grads = unstack(inputs[0], 0);
  Values given_grads(saved.size());
  Values product_grads(saved.size());
  for (size_t t = saved.size(); t-- > 0;) {
    Step step(width, usual);
    step.split(kBefore, states[t], layout.states);
    step.split(kAfter, states[t + 1], layout.states);
    step.split(kSaved, saved[t], layout.saved);
    step.split(kAfterGrad, where(active[t], state_grads[t + 1], 0), layout.states);
    for (const CellStage& stage : layout.stages | std::views::reverse) {
      cell_backward(step, stage.formula);
      step.add(gradient_of(stage.operand), stage.slot,
               matmul(step.join(product_grad, stage.gates, stage.first_gate),
                      gates_of(inputs[1], 0, stage, width)));
    }
    state_grads[t] = state_grads[t] +
                     where(active[t], step.join(kBeforeGrad, layout.states), state_grads[t + 1]);
    given_grads[t] = step.join(kGivenGrad, layout.gates);
    product_grads[t] = step.join(product_grad, layout.gates);
  }
  Graph& graph = inputs[0].graph();
  Values results{state_grads[0], stack_steps(graph, given_grads, types[1])};
  if (layout.scales_product) results.push_back(stack_steps(graph, product_grads, types[2]));
  return results;
}

// One matmul for each stage, over all the steps.
Value weights_gradient(const Backward& backward, Value product_grad) {
  const Dim width = backward.input(1).dim(1);
  const Value rows = flatten(product_grad, -1);
  Values parts;
  for (const CellStage& stage : layout_in(backward.attrs()).stages) {
    const Value array = flatten(backward.output(stage.operand == kSaved ? 1 : 0), -1);
    const Value operand = slice(array, {0, width * stage.slot}, {rows.dim(0), width}, {1, 1});
    parts.push_back(matmul(swap_last_axes(gates_of(rows, 1, stage, width)), operand));
  }
  return concat(parts, 0);
}

Values recurrence_gradient(const Backward& backward) {
  if (!backward.gradient()) return {};
  const Values grads =
      backward.node.graph->apply(kRecurrenceGrad,
                                 {backward.gradient(), backward.input(1), backward.input(2),
                                  backward.output(0), backward.output(1)},
                                 backward.attrs());
  // Flat, as the input's bias sums it, so that the two sums are usually one.
  return {
      grads[1], weights_gradient(backward, grads.back()), {}, flatten(grads.back(), -1), grads[0]};
}

double recurrence_flops(const Signature& signature) {
  return product_flops(signature.inputs[2].size(), signature.inputs[1].size());
}

struct RecurrenceSample {
  Attrs attrs;
  int64_t steps, batch, width;
  Value weights, active;

  explicit RecurrenceSample(Sampler& s)
      : attrs{.ints = {s.pick(0, static_cast<int64_t>(Cell::kLstm))}},
        steps(s.pick(1, 3)),
        batch(s.size()),
        width(s.size()) {
    const double bound = 1 / std::sqrt(width);
    weights = s.floats({layout_in(attrs).gates * width, width}, -bound, bound);
    active = less(0, s.indices({steps, batch}, 4));
  }
};

}  // namespace

const CellLayout& layout_of(Cell cell) {
  using enum CellFormula;
  static constexpr std::array<CellStage, 6> kStages{{{kTanh, 0, 1},
                                                     {kRelu, 0, 1},
                                                     {kGru, 0, 3},
                                                     {kGruGates, 0, 2},
                                                     {kGruCandidate, 2, 1, kSaved, 3},
                                                     {kLstm, 0, 4}}};
  constexpr std::span kAll(kStages);
  static constexpr std::array<CellLayout, 5> kLayouts{{{1, 1, 1, kAll.subspan(0, 1)},
                                                       {1, 1, 1, kAll.subspan(1, 1)},
                                                       {3, 1, 4, kAll.subspan(2, 1), true},
                                                       {3, 1, 4, kAll.subspan(3, 2)},
                                                       {4, 2, 4, kAll.subspan(5, 1)}}};
  return kLayouts[static_cast<size_t>(cell)];
}

const Op& kRecurrence = define({
    .name = "recurrence",
    .infer = infer_recurrence,
    .gradient = recurrence_gradient,
    .decompose = [](const Values& inputs, const Attrs& attrs) { return unroll(inputs, attrs, {}); },
    .rounds_operands = true,
    .flops = recurrence_flops,
    .example = [](Sampler& s) -> Values {
      const auto [attrs, steps, batch, width, weights, active] = RecurrenceSample(s);
      const CellLayout& layout = layout_in(attrs);
      return {recur(static_cast<Cell>(attrs.ints[0]),
                    {s.floats({steps, batch, layout.gates * width}), weights, active,
                     s.floats({layout.gates * width}), s.floats({batch, layout.states * width})})};
    },
});

const Op& kRecurrenceGrad = define({
    .name = "recurrence_grad",
    .infer = infer_recurrence_grad,
    .decompose = unroll_backward,
    .rounds_operands = true,
    .flops = recurrence_flops,
    .example =
        [](Sampler& s) {
          const auto [attrs, steps, batch, width, weights, active] = RecurrenceSample(s);
          const Shape states{steps + 1, batch, layout_in(attrs).states * width};
          const Shape saved{steps, batch, layout_in(attrs).saved * width};
          return weights.graph().apply(
              kRecurrenceGrad,
              {s.floats(states), weights, active, s.floats(states), s.floats(saved, -0.3, 1)},
              attrs);
        },
});

Value recur(Cell cell, const Recurrence& inputs, const std::optional<CellVariant>& variant) {
  const Values values{inputs.given, inputs.weights, inputs.active, inputs.bias, inputs.initial};
  const Attrs attrs{.ints = {static_cast<int64_t>(cell)}};
  return variant ? unroll(values, attrs, *variant)[0]
                 : inputs.given.graph().apply(kRecurrence, values, attrs)[0];
}

}  // namespace onnxtrain::ops
