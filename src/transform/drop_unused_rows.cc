#include <algorithm>
#include <optional>

#include "ir/rewrite.h"
#include "ops/attention.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/norm.h"
#include "ops/random.h"
#include "transform/passes.h"

// Going backward, each value learns whether all its readers want the same slice of it. If its op
// treats that axis row by row, the op's inputs are asked for that slice in turn.
namespace onnxtrain {
namespace {

using namespace ops;

constexpr int kWhole = -1;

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

int broadcast_axis(Value input, Value output, int axis) {
  const int own = axis - output.rank() + input.rank();
  return own < 0 || input.dim(own).is(1) ? kWhole : own;
}

std::optional<int> reshaped_axis(Value input, Value output, int axis) {
  const Dim before = product(std::span(output.shape()).first(axis));
  for (int own = 0; own < input.rank(); ++own) {
    if (identical(input.dim(own), output.dim(axis)) &&
        identical(product(std::span(input.shape()).first(own)), before))
      return own;
  }
  return std::nullopt;
}

// The axis of each input that gives these rows of the first output, or nothing if there is none.
std::optional<std::vector<int>> input_axes(const Node& node, const Rows& rows) {
  const Value output = node.output();
  const int axis = rows.axis;
  std::vector<int> axes(node.inputs.size(), kWhole);
  // Dropout numbers its elements from the first.
  const bool starts_first = rows.start.is(0);
  const bool works_by_row = node.op == &kLayerNorm || node.op == &kRmsNorm ||
                            node.op == &kSoftmax ||
                            (node.op == &kMatMul && node.inputs[1].rank() == 2);
  if (node.op->element_loop != nullptr || node.op == &kBroadcast) {
    std::ranges::transform(node.inputs, axes.begin(),
                           [&](Value input) { return broadcast_axis(input, output, axis); });
  } else if ((works_by_row && axis + 1 < output.rank()) || (node.op == &kDropout && starts_first)) {
    axes[0] = axis;
  } else if (node.op == &kTranspose) {
    axes[0] = static_cast<int>(node.attrs.ints[axis]);
  } else if (node.op == &kReshape) {
    const std::optional<int> own = reshaped_axis(node.inputs[0], output, axis);
    if (!own) return std::nullopt;
    axes[0] = *own;
  } else if (node.op == &kAttention && axis == 1 &&
             (starts_first || AttentionSettings::from(node.attrs).dropout_rate == 0)) {
    axes[kQueries] = axes[kScoreBias] = 2;
  } else {
    return std::nullopt;
  }
  return axes;
}

Attrs attrs_for(const Node& node, const Rows& rows) {
  Attrs attrs = node.attrs;
  if (node.op == &kAttention) {
    AttentionSettings settings = AttentionSettings::from(attrs);
    if (settings.all_queries.is(0)) settings.all_queries = node.output().dim(1);
    return settings.to_attrs();
  }
  if (node.op == &kReshape || node.op == &kBroadcast || node.op == &kDropout)
    attrs.dims[rows.axis] = rows.length;
  return attrs;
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
    const std::optional<std::vector<int>> axes =
        rows->axis == kWhole ? std::nullopt : input_axes(*node, *rows);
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
    const std::optional<std::vector<int>> axes =
        rows.axis == kWhole ? std::nullopt : input_axes(old, rows);
    if (!axes) return std::nullopt;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if ((*axes)[i] != kWhole && !is_cut(old.inputs[i]))
        inputs[i] = slice_axis(inputs[i], (*axes)[i], rows.start, rows.length);
    }
    return inputs[0].graph().apply(*old.op, inputs, attrs_for(old, rows));
  });
}

}  // namespace onnxtrain
