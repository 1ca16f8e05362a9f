#include "transform/row_wise.h"

#include <algorithm>

#include "ops/attention.h"
#include "ops/detach.h"
#include "ops/indexing.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/norm.h"
#include "ops/random.h"
#include "ops/reduce.h"
#include "ops/softmax.h"

namespace onnxtrain {
namespace {

using namespace ops;
using InputAxes = std::optional<std::vector<int>>;

bool is_one_of(const Node& node, std::initializer_list<const Op*> ops) {
  return std::ranges::count(ops, node.op) > 0;
}

// The first `count` inputs have the rows along `axis`.
InputAxes of_first(const Node& node, int count, int axis) {
  std::vector<int> axes(node.inputs.size(), kWhole);
  std::fill_n(axes.begin(), count, axis);
  return axes;
}

InputAxes broadcast_axes(const Node& node, int axis) {
  const Value output = node.output();
  std::vector<int> axes;
  for (const Value input : node.inputs) {
    const int own = axis - output.rank() + input.rank();
    // Where a named axis was broadcast, the trace has a guard that it is one.
    const bool repeats =
        own < 0 || input.dim(own).is(1) || input.dim(own).hint() != output.dim(axis).hint();
    axes.push_back(repeats ? kWhole : own);
  }
  return axes;
}

InputAxes reshaped_axes(const Node& node, int axis) {
  const Value input = node.inputs[0];
  const Dim before = product(std::span(node.output().shape()).first(axis));
  for (int own = 0; own < input.rank(); ++own) {
    if (identical(input.dim(own), node.output().dim(axis)) &&
        identical(product(std::span(input.shape()).first(own)), before))
      return std::vector{own};
  }
  return std::nullopt;
}

InputAxes gathered_axes(const Node& node, int axis) {
  const int first = static_cast<int>(node.attrs.ints[0]);
  const int rank = node.inputs[1].rank();
  if (axis >= first && axis < first + rank) return std::vector{kWhole, axis - first};
  return std::vector{axis < first ? axis : axis - rank + 1, kWhole};
}

InputAxes matmul_axes(const Node& node, int axis) {
  const int rank = node.output().rank();
  if (axis + 1 == rank) return std::nullopt;
  return of_first(node, node.inputs[1].rank() > 2 && axis + 2 < rank ? 2 : 1, axis);
}

InputAxes attention_axes(const Node& node, int axis) {
  if (is_packed_attention(node.inputs.size())) return std::nullopt;
  if (axis == 0) return of_first(node, kScoreBias + 1, 0);
  if (axis != 1) return std::nullopt;
  std::vector<int> axes(node.inputs.size(), kWhole);
  axes[kQueries] = axes[kScoreBias] = 2;
  return axes;
}

// For an op whose inputs have the axes of its output.
bool keeps_axis(const Node& node, int axis) {
  if (is_one_of(node, {&kLayerNorm, &kRmsNorm, &kSoftmax, &kLogSoftmax, &kArgMax}))
    return axis + 1 < node.output().rank();
  if (is_one_of(node, {&kReduceSum, &kReduceMax, &kReduceMin, &kReduceProduct, &kConcat}))
    return std::ranges::count(node.attrs.ints, axis) == 0;
  if (is_one_of(node, {&kSlice, &kPad}))
    return node.attrs.ints[axis] == 1 &&
           identical(node.inputs[0].dim(axis), node.output().dim(axis));
  return is_one_of(node, {&kDropout, &kDetach, &kCopy, &kCrossEntropy});
}

}  // namespace

InputAxes input_axes(const Node& node, int axis) {
  if (node.op->element_loop != nullptr || node.op == &kBroadcast) return broadcast_axes(node, axis);
  if (node.op == &kTranspose) return std::vector{static_cast<int>(node.attrs.ints[axis])};
  if (node.op == &kReshape) return reshaped_axes(node, axis);
  if (node.op == &kGather) return gathered_axes(node, axis);
  if (node.op == &kMatMul) return matmul_axes(node, axis);
  if (node.op == &kAttention) return attention_axes(node, axis);
  // Packed tokens draw by a list of places.
  if (node.op == &kDropout && node.inputs.size() > 2 && axis == node.attrs.ints[1])
    return std::nullopt;
  if (!keeps_axis(node, axis)) return std::nullopt;
  const bool of_all = is_one_of(node, {&kConcat, &kCrossEntropy});
  return of_first(node, of_all ? static_cast<int>(node.inputs.size()) : 1, axis);
}

Attrs with_length(const Node& node, Attrs attrs, int axis, Dim length) {
  if (is_one_of(node, {&kReshape, &kBroadcast, &kDropout})) attrs.dims[axis] = length;
  if (is_one_of(node, {&kSlice, &kPad})) attrs.dims[node.output().rank() + axis] = length;
  return attrs;
}

}  // namespace onnxtrain
