#include "ops/indexing.h"

#include "base/error.h"
#include "onnx/narrow_types.h"
#include "onnx/node.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/validate.h"

// ONNX ops that address elements by index.
namespace onnxtrain {
namespace {

using namespace ops;

Results lower_gather(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value indices = node.input(1);
  const int64_t axis = checked_axis(node.integer("axis", 0), x.rank());
  if (const std::optional<Dims> known = known_sizes(indices); known && indices.rank() == 0) {
    const Dim index = holds_less((*known)[0], 0) ? (*known)[0] + x.dim(axis) : (*known)[0];
    return {squeeze(slice_axis(x, axis, index, 1), {axis})};
  }
  return {gather(x, check_indices(indices, x.dim(axis)), axis)};
}

Results lower_gather_elements(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t axis = checked_axis(node.integer("axis", 0), x.rank());
  return {gather_elements(x, check_indices(node.input(1), x.dim(axis)), axis)};
}

// For indices whose last axis lists coordinates: x with the axes that they address merged into
// one, and their positions along it.
std::pair<Value, Value> address_rows(Value x, Value indices, int64_t batch_axes) {
  require_rank(indices, static_cast<int>(batch_axes) + 1, "indices");
  const int64_t addressed = batch_axes + indices.dim(-1).pin();
  if (batch_axes < 0 || addressed > x.rank()) {
    fail("indices {} do not fit {}", to_string(indices.shape()), to_string(x.shape()));
  }
  const std::span<const Dim> shape = x.shape();
  Dims places(indices.shape().begin(), indices.shape().end() - 1);
  Dims batch(shape.begin(), shape.begin() + batch_axes);
  batch.resize(places.size(), 1);
  Value rows = broadcast(reshape(iota(x.graph(), product(batch)), batch), places);
  for (int64_t axis = batch_axes; axis < addressed; ++axis) {
    const Value coordinate = reshape(slice_axis(indices, -1, axis - batch_axes, 1), places);
    rows = rows * size_like(rows, shape[axis]) + check_indices(coordinate, shape[axis]);
  }
  Dims merged{product(shape.first(addressed))};
  merged.insert(merged.end(), shape.begin() + addressed, shape.end());
  return {reshape(x, merged), rows};
}

Results lower_gather_nd(const OnnxNode& node) {
  const auto [table, rows] =
      address_rows(node.input(0), node.input(1), node.integer("batch_dims", 0));
  return {gather(table, rows, 0)};
}

Value scatter_rows(const OnnxNode& node, Value table, Value rows, Value updates) {
  const std::string reduction = node.string("reduction", "none");
  if (reduction == "add" || reduction == "mean") {
    const auto with = [&](Value start, Value added) {
      return scatter(broadcast(start, table.shape()), rows, added, Combine::kAdd);
    };
    const Value sum = with(table, updates);
    if (reduction == "add") return sum;
    const Value count = with(scalar_like(table, 1), full_like(updates, 1));
    // An integer mean rounds down.
    return is_float(sum.dtype()) ? sum / count
                                 : sum / count - cast(less(remainder(sum, count), 0), sum.dtype());
  }
  static const std::map<std::string, Combine> kCombines = {{"none", Combine::kReplace},
                                                           {"mul", Combine::kMultiply},
                                                           {"max", Combine::kMaximum},
                                                           {"min", Combine::kMinimum}};
  if (!kCombines.contains(reduction)) fail("the reduction '{}' is not supported", reduction);
  return scatter(table, rows, updates, kCombines.at(reduction));
}

Results lower_scatter_elements(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t axis = checked_axis(node.integer("axis", 0), x.rank());
  const Value positions =
      flat_positions(x.shape(), check_indices(node.input(1), x.dim(axis)), axis);
  return {reshape(scatter_rows(node, reshape(x, {x.size()}), positions, node.input(2)), x.shape())};
}

Results lower_scatter_nd(const OnnxNode& node) {
  const auto [table, rows] = address_rows(node.input(0), node.input(1), 0);
  return {reshape(scatter_rows(node, table, rows, node.input(2)), node.input(0).shape())};
}

Results lower_one_hot(const OnnxNode& node) {
  const Value given = unsqueeze(cast(node.input(0), DType::kInt64), -1);
  const Dim depth = require_sizes(reshape(node.input(1), {}))[0];
  const Value indices = where(less(given, 0), given + size_like(given, depth), given);
  const auto value = [&](int which) {
    return reshape(slice_axis(reshape(node.input(2), {2}), 0, which, 1), {});
  };
  return {move_axis(where(equal(indices, iota(node.graph(), depth)), value(1), value(0)), -1,
                    node.integer("axis", -1))};
}

// Each element's column less its row, for a matrix as large as the last two axes.
Value diagonals(Value x) {
  require_rank(x, 2, "a matrix");
  return iota(x.graph(), x.dim(-1)) - unsqueeze(iota(x.graph(), x.dim(-2)), 1);
}

Results lower_trilu(const OnnxNode& node) {
  const Value places = diagonals(node.input(0));
  const Value edge = node.has_input(1) ? reshape(node.input(1), {}) : scalar_like(places, 0);
  return {where(node.flag("upper", true) ? less_equal(edge, places) : less_equal(places, edge),
                node.input(0), 0)};
}

Results lower_eye_like(const OnnxNode& node) {
  return {typed(equal(diagonals(node.input(0)), static_cast<double>(node.integer("k", 0))),
                node.integer("dtype", node.element_type(0)))};
}

Results lower_reverse_sequence(const OnnxNode& node) {
  const int64_t time_axis = node.integer("time_axis", 0);
  require_rank(node.input(0), 2, "an input");
  if (node.integer("batch_axis", 1) != 1 - time_axis)
    fail("its time and batch axes must be 0 and 1");
  const Value x = move_axis(node.input(0), time_axis, 1);
  require_shape(node.input(1), {x.dim(0)}, "lengths");
  const Value lengths =
      unsqueeze(check_indices(node.input(1), x.dim(1) + 1, {"length", /*wraps=*/false}), 1);
  const Value steps = iota(x.graph(), x.dim(1));
  const Value sources = unsqueeze(where(less(steps, lengths), lengths - 1 - steps, steps), -1);
  const auto [table, rows] = address_rows(x, sources, 1);
  return {move_axis(gather(table, rows, 0), 1, time_axis)};
}

const bool kAdded = add_lowerings({
    {"EyeLike", lower_eye_like},
    {"Gather", lower_gather},
    {"GatherElements", lower_gather_elements},
    {"GatherND", lower_gather_nd},
    {"OneHot", lower_one_hot},
    {"ReverseSequence", lower_reverse_sequence},
    {"Scatter", lower_scatter_elements},
    {"ScatterElements", lower_scatter_elements},
    {"ScatterND", lower_scatter_nd},
    {"Trilu", lower_trilu},
});

}  // namespace
}  // namespace onnxtrain
