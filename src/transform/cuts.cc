#include "transform/cuts.h"

#include <algorithm>

#include "ops/advance_key.h"
#include "ops/attention.h"
#include "ops/blend.h"
#include "ops/conv.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/norm.h"
#include "ops/pool.h"
#include "ops/random.h"
#include "ops/recurrent.h"
#include "ops/reduce.h"
#include "ops/scan.h"
#include "ops/softmax.h"
#include "ops/stand_in.h"
#include "ops/validate.h"

namespace onnxtrain {
namespace {

using namespace ops;

// The axis of the rows in each input and output. Inputs beyond those listed are read whole, and
// the last entry stands for any further outputs.
struct RowAxes {
  std::vector<int> inputs, outputs;
};

using Rule = std::optional<RowAxes>;

bool is_one_of(const Node& node, std::initializer_list<const Op*> ops) {
  return std::ranges::count(ops, node.op) > 0;
}

// The ops whose examples lie along one fixed axis.
Rule by_example(const Node& node) {
  if (is_one_of(node, {&kConv, &kConvInputGrad, &kMaxPool, &kSumPool, &kSumUnpool, &kGroupNorm}))
    return {{{0}, {0}}};
  if (node.op == &kConvWeightGrad) return {{{0, 0}, {kSummed}}};
  if (node.op == &kMaxUnpool) return {{{0, 0}, {0}}};
  if (node.op == &kGroupNormGrad) return {{{0, 0, kWhole, 0, 0}, {0}}};
  if (is_one_of(node, {&kAttention, &kAttentionGrad}) && !is_packed_attention(node.inputs.size()))
    return {{{0, 0, 0, 0, kWhole, 0, 0, 0, 0}, {0}}};
  if (node.op == &kRecurrence) return {{{1, kWhole, 1, kWhole, 0}, {1}}};
  if (node.op == &kRecurrenceGrad) return {{{1, kWhole, 1, 1, 1}, {0, 1}}};
  if (is_one_of(node, {&kBlend, &kBlendTableGrad}) && node.attrs.ints[0] > 0) return {{{0}, {0}}};
  return std::nullopt;
}

Rule for_product(const Node& node, int input, int axis) {
  const int left = node.inputs[0].rank();
  const int right = node.inputs[1].rank();
  if (node.inputs.size() > 2) return std::nullopt;
  if (axis == (input == 0 ? left - 1 : right - 2)) return {{{left - 1, right - 2}, {kSummed}}};
  if (input == 1 && axis == right - 1) return {{{kWhole, axis}, {left - 1}}};
  return std::nullopt;
}

Rule for_scatter_add(const Node& node, int input, int axis) {
  const int first = static_cast<int>(node.attrs.ints[0]);
  const int rank = node.inputs[1].rank();
  if (input == 1) axis += first;
  if (axis >= first && axis < first + rank) return {{{axis, axis - first}, {kSummed}}};
  return {{{axis}, {axis < first ? axis : axis - rank + 1}}};
}

// The ops that `input_axes` leaves out: those of the backward pass, and those that add rows up.
Rule beyond_row_wise(const Node& node, int input, int axis) {
  const bool is_last = axis + 1 == node.inputs[input].rank();
  if (is_check(node)) return {{{axis}, {axis}}};
  if (node.op == &kReduceSum) return {{{axis}, {kSummed}}};
  if (node.op == &kMatMul) return for_product(node, input, axis);
  if (node.op == &kScatterAdd) return for_scatter_add(node, input, axis);
  if (is_one_of(node, {&kLayerNormGrad, &kRmsNormGrad}) && !is_last)
    return {{{axis, axis, kWhole, axis, axis}, {axis, kSummed}}};
  if (node.op == &kStandIn || (node.op == &kSoftmaxGrad && !is_last) ||
      (node.op == &kAddToSlice && node.attrs.ints[axis] == 1 &&
       identical(node.inputs[0].dim(axis), node.inputs[1].dim(axis))) ||
      (node.op == &kLinearScan && node.attrs.ints[0] != axis &&
       identical(node.inputs[0].shape(), node.inputs.back().shape()))) {
    return {{{axis, axis}, {axis}}};
  }
  return std::nullopt;
}

Rule rule_for(const Node& node, int input, int axis) {
  if (Rule rule = by_example(node)) return rule;
  for (int own = 0; own < node.output().rank(); ++own) {
    std::optional<std::vector<int>> axes = input_axes(node, own);
    if (axes && (*axes)[input] == axis) return {{*std::move(axes), {own}}};
  }
  return beyond_row_wise(node, input, axis);
}

std::optional<Cut> reshaped(const Node& node, const Cut& cut, Dim rows) {
  const Dim outer = product(std::span(node.inputs[0].shape()).first(cut.axis)) * cut.outer;
  Dim before = 1;
  for (int axis = 0; axis < node.output().rank() && outer.hint() > 0; ++axis) {
    const Dim size = node.output().dim(axis);
    if (before.hint() * size.hint() > outer.hint()) {
      const Dim own = holds_equal(outer, before) ? 1 : floor_div(outer, before);
      const bool fits = holds_equal(before * own, outer) &&
                        holds_equal(floor_div(size, own * rows) * own * rows, size);
      return fits ? std::optional(Cut{axis, own}) : std::nullopt;
    }
    before = before * size;
  }
  return std::nullopt;
}

// A slice of the outer part of a flattened axis, such as all steps but the last of [steps * batch].
std::optional<Cut> sliced(const Node& node, const Cut& cut) {
  const Dim group = floor_div(node.inputs[0].dim(cut.axis), cut.outer);
  const auto is_in_groups = [&](Dim size) {
    return holds_equal(floor_div(size, group) * group, size);
  };
  const Dim length = node.output().dim(cut.axis);
  if (node.attrs.ints[cut.axis] != 1 || !is_in_groups(node.attrs.dims[cut.axis]) ||
      !is_in_groups(length))
    return std::nullopt;
  return Cut{cut.axis, floor_div(length, group)};
}

bool draws(const Node& node) {
  return node.op == &kDropout || (is_one_of(node, {&kAttention, &kAttentionGrad}) &&
                                  AttentionSettings::from(node.attrs).dropout_rate > 0);
}

// How many of an axis's `size` elements belong to each row.
Dim per_row(Dim size, Dim rows) { return holds_equal(size, rows) ? 1 : floor_div(size, rows); }

// `shape`, with the axis of the cut taken apart around its `rows`.
Dims unflattened(Dims shape, const Cut& cut, Dim rows) {
  shape[cut.axis] = per_row(shape[cut.axis], cut.outer * rows);
  shape.insert(shape.begin() + cut.axis, {cut.outer, rows});
  return shape;
}

}  // namespace

std::optional<NodeCuts> cuts_from(const Node& node, int input, const Cut& cut, Dim rows) {
  if (node.op == &kReshape || (node.op == &kSlice && !cut.outer.is(1))) {
    const std::optional<Cut> output =
        node.op == &kReshape ? reshaped(node, cut, rows) : sliced(node, cut);
    return output ? std::optional(NodeCuts{{cut}, {*output}}) : std::nullopt;
  }
  Rule rule = rule_for(node, input, cut.axis);
  if (!rule || (draws(node) && !cut.outer.is(1))) return std::nullopt;
  rule->inputs.resize(node.inputs.size(), kWhole);
  rule->outputs.resize(node.types.size(), int{rule->outputs.back()});
  if (rule->inputs[input] != cut.axis) return std::nullopt;
  NodeCuts cuts;
  for (const int axis : rule->inputs) cuts.inputs.push_back({axis, cut.outer});
  for (const int axis : rule->outputs) cuts.outputs.push_back({axis, cut.outer});
  return cuts;
}

Value Part::of(Value whole, const Cut& cut) const {
  if (!cut.has_rows()) return whole;
  const Dim each = per_row(whole.dim(cut.axis), rows);
  if (cut.outer.is(1)) return slice_axis(whole, cut.axis, start * each, length * each);
  Dims shape = whole.shape();
  shape[cut.axis] = length * each;
  const Value apart = reshape(whole, unflattened(whole.shape(), cut, rows));
  return reshape(slice_axis(apart, cut.axis + 1, start, length), shape);
}

Values Part::apply(const Node& node, const NodeCuts& cuts, Values inputs) const {
  Graph& graph = inputs[0].graph();
  const int axis = cuts.outputs[0].axis;
  if (axis == kSummed) return graph.apply(*node.op, std::move(inputs), node.attrs);

  const Dim each = per_row(node.output().dim(axis), rows);
  Attrs attrs = with_length(node, node.attrs, axis, length * each);
  if (is_one_of(node, {&kScatterAdd, &kBlendTableGrad})) attrs.dims[axis] = length * each;
  if (node.op == &kSlice) attrs.dims[axis] = floor_div(attrs.dims[axis], rows) * length;
  if (node.op == &kAddToSlice) attrs.dims[node.output().rank() + axis] = length * each;
  if (node.op == &kDropout) {
    const Dim stride = attrs.dims[node.output().rank() + axis];
    inputs[1] = advance_key(inputs[1], attrs.ints[0], start * each * stride);
  } else if (draws(node)) {
    const AttentionSettings settings = AttentionSettings::from(attrs);
    const Value scores = node.inputs[kScoreBias];
    const Dim stride = scores.dim(1) * max(scores.dim(2), settings.all_queries) * scores.dim(3);
    inputs[kRandomKey] =
        advance_key(inputs[kRandomKey], settings.dropout_stream, start * each * stride);
  }
  return graph.apply(*node.op, std::move(inputs), std::move(attrs));
}

Value join_parts(const Values& values, const std::vector<Part>& parts, const Cut& cut,
                 const Dims& shape) {
  if (cut.outer.is(1)) return reshape(concat(values, cut.axis), shape);
  Dims apart = unflattened(shape, cut, parts[0].rows);
  Values pieces;
  for (size_t i = 0; i < values.size(); ++i) {
    apart[cut.axis + 1] = parts[i].length;
    pieces.push_back(reshape(values[i], apart));
  }
  return reshape(concat(pieces, cut.axis + 1), shape);
}

Value add_part(Value total, Value part) {
  if (!total) return part;
  if (part.is(kScatterAdd) && part.node().attrs.ints[0] == 0)
    return scatter(total, part.operand(1), part.operand(0), Combine::kAdd);
  if (!is_float(part.dtype()) || part.rank() == 0) return total + part;
  // Fusion would put a plain sum off until it is read.
  Attrs everything{.ints = Shape(part.rank(), 1), .dims = Dims(part.rank())};
  everything.dims.insert(everything.dims.end(), part.shape().begin(), part.shape().end());
  return part.graph().apply(kAddToSlice, {total, part}, everything)[0];
}

}  // namespace onnxtrain
