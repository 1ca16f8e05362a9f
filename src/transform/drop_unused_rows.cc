#include <algorithm>
#include <optional>

#include "ir/rewrite.h"
#include "ops/attention.h"
#include "ops/movement.h"
#include "ops/random.h"
#include "transform/passes.h"
#include "transform/row_wise.h"

// Going backward, each value learns whether all its readers want the same slice of it. If its op
// treats that axis row by row, the op's inputs are asked for that slice in turn.
namespace onnxtrain {
namespace {

using namespace ops;

struct Rows {
  int axis = kWhole;
  Dim start, length;

  bool operator==(const Rows& other) const {
    return axis == other.axis && identical(start, other.start) && identical(length, other.length);
  }
  Rows along(int other) const { return other == kWhole ? Rows() : Rows{other, start, length}; }
};

// The whole, unless the node cuts one axis and keeps its order.
Rows sliced_rows(const Node& node) {
  Rows rows;
  for (int axis = 0; axis < node.output().rank(); ++axis) {
    if (node.attrs.ints[axis] != 1) return {};
    if (identical(node.output().dim(axis), node.inputs[0].dim(axis))) continue;
    if (rows.axis != kWhole) return {};
    rows = {axis, node.attrs.dims[axis], node.output().dim(axis)};
  }
  return rows;
}

// The axis of each input that gives these rows of the first output, or nothing if there is none.
std::optional<std::vector<int>> sliced_axes(const Node& node, const Rows& rows) {
  if (rows.axis == kWhole || node.op == &kSlice || (node.op == &kAttention && rows.axis != 1))
    return std::nullopt;
  const bool draws = node.op == &kDropout || (node.op == &kAttention &&
                                              AttentionSettings::from(node.attrs).dropout_rate > 0);
  // Dropout numbers its elements from the first.
  return draws && !rows.start.is(0) ? std::nullopt : input_axes(node, rows.axis);
}

Attrs attrs_for(const Node& node, const Rows& rows) {
  if (node.op != &kAttention) return with_length(node, node.attrs, rows.axis, rows.length);
  AttentionSettings settings = AttentionSettings::from(node.attrs);
  if (settings.all_queries.is(0)) settings.all_queries = node.output().dim(1);
  return settings.to_attrs();
}

// For each node, the rows of its first output that it is to compute.
std::vector<Rows> rows_to_compute(const Graph& graph) {
  std::vector<std::optional<Rows>> wanted(graph.nodes().size());
  const auto want = [&](Value value, const Rows& rows) {
    std::optional<Rows>& known = wanted[value.node().id];
    known = value.index() == 0 && known.value_or(rows) == rows ? rows : Rows();
  };
  for (const Value result : graph.results()) want(result, {});
  std::vector<Rows> computed(wanted.size());
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
    const std::optional<Rows> rows = wanted[node->id];
    if (!rows) continue;
    const std::optional<std::vector<int>> axes = sliced_axes(*node, *rows);
    if (axes) computed[node->id] = *rows;
    for (size_t i = 0; i < node->inputs.size(); ++i)
      want(node->inputs[i], axes                  ? rows->along((*axes)[i])
                            : node->op == &kSlice ? sliced_rows(*node)
                                                  : Rows());
  }
  return computed;
}

}  // namespace

std::unique_ptr<Graph> drop_unused_rows(const Graph& graph) {
  const std::vector<Rows> computed = rows_to_compute(graph);
  const auto is_cut = [&](Value value) { return computed[value.node().id].axis != kWhole; };
  return rewrite(graph, [&](const Node& old, Values inputs) -> std::optional<Values> {
    if (old.op == &kSlice && is_cut(old.inputs[0])) return inputs;
    const Rows& rows = computed[old.id];
    const std::optional<std::vector<int>> axes = sliced_axes(old, rows);
    if (!axes) return std::nullopt;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if ((*axes)[i] != kWhole && !is_cut(old.inputs[i]))
        inputs[i] = slice_axis(inputs[i], (*axes)[i], rows.start, rows.length);
    }
    return inputs[0].graph().apply(*old.op, inputs, attrs_for(old, rows));
  });
}

}  // namespace onnxtrain
