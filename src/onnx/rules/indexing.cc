#include "ops/indexing.h"

#include "base/error.h"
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

const bool kAdded = add_lowerings({
    {"Gather", lower_gather},
    {"GatherElements", lower_gather_elements},
    {"GatherND", lower_gather_nd},
});

}  // namespace
}  // namespace onnxtrain
