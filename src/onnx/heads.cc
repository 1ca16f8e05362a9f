#include "onnx/heads.h"

#include "base/error.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/validate.h"

namespace onnxtrain {
namespace {

using namespace ops;

Value per_row(Value numbers) {
  return reshape(cast(numbers, DType::kInt64), {numbers.size(), 1, 1, 1});
}

// For each row and each place in its cache, the place in the update that would go there.
Value update_places(Value starts, Dim capacity, Dim length, bool circular) {
  const Dim limit = circular ? std::numeric_limits<int64_t>::max() : capacity - length + 1;
  starts = unsqueeze(check_indices(starts, limit, {.noun = "write index", .wraps = false}), 1);
  const Value places = iota(starts.graph(), capacity);
  if (!circular) return places - starts;
  const Value period = size_like(starts, capacity);
  const Value shifted = places - (starts - starts / period * period);
  return where(less(shifted, 0), shifted + period, shifted);
}

}  // namespace

void require_axes(Value x, int rank, const char* role) {
  if (x.rank() != rank) fail("needs {} with {} axes, but got {}", role, rank, to_string(x.shape()));
}

int64_t head_count(const OnnxNode& node, std::string_view attribute) {
  const int64_t count = node.integer(attribute);
  if (count < 1 || count > std::numeric_limits<int32_t>::max()) {
    fail("{} is {}, but must be a positive number of heads", attribute, count);
  }
  return count;
}

Value split_heads(Value x, Dim heads, const char* role) {
  require_axes(x, 3, role);
  if (holds_less(heads, 1) || !holds_equal(floor_div(x.dim(2), heads) * heads, x.dim(2))) {
    fail("cannot split {} of shape {} into {} heads", role, to_string(x.shape()), heads.hint());
  }
  return move_axis(reshape(x, {x.dim(0), x.dim(1), heads, floor_div(x.dim(2), heads)}), 2, 1);
}

Value merge_heads(Value x) {
  return reshape(move_axis(x, 1, 2), {x.dim(0), x.dim(2), x.dim(1) * x.dim(3)});
}

Value repeat_heads(Value x, Dim heads) {
  if (holds_equal(x.dim(1), heads)) return x;
  if (holds_less(x.dim(1), 1) || !holds_equal(floor_div(heads, x.dim(1)) * x.dim(1), heads)) {
    fail("{} heads cannot share {} heads evenly", heads.hint(), x.dim(1).hint());
  }
  const Dims groups{x.dim(0), x.dim(1), floor_div(heads, x.dim(1)), x.dim(2), x.dim(3)};
  return reshape(broadcast(unsqueeze(x, 2), groups), {x.dim(0), heads, x.dim(2), x.dim(3)});
}

Value after_past(Value past, Value x) {
  if (!past) return x;
  require_axes(past, 4, "a past state");
  require_shape(past, {x.dim(0), x.dim(1), past.dim(2), x.dim(3)}, "a past state");
  return past.dim(2).is(0) ? x : concat({past, x}, 2);
}

Value write_cache(Value cache, Value update, Value starts, int64_t axis, bool circular) {
  require_axes(update, cache.rank(), "an update");
  const Dim length = update.dim(axis);
  Dims shape = cache.shape();
  shape[axis] = length;
  require_shape(update, shape, "an update");
  require_shape(starts, {cache.dim(0)}, "write indices");
  if (holds_less(cache.dim(axis), length)) {
    fail("the update {} is longer than the cache {}", to_string(shape), to_string(cache.shape()));
  }
  if (holds_equal(length, 0)) return cache;

  const Value places = update_places(starts, cache.dim(axis), length, circular);
  const Value nearest = minimum(maximum(places, 0), size_like(places, length - 1));
  const Value rows = unsqueeze(iota(cache.graph(), cache.dim(0)), 1) * size_like(places, length);
  const Value old = move_axis(cache, axis, 1);
  const Value written = gather(flatten(move_axis(update, axis, 1), 2), rows + nearest, 0);
  const Value kept = reshape(old, written.shape());
  const Value merged = where(unsqueeze(equal(places, nearest), -1), written, kept);
  return move_axis(reshape(merged, old.shape()), 1, axis);
}

Value head_scale(const OnnxNode& node, Value queries) {
  const double scale = node.real("scale", 0);
  return scale != 0 ? scalar_like(queries, scale) : 1 / sqrt(size_like(queries, queries.dim(3)));
}

Value scaled_scores(const OnnxNode& node, Value queries, Value keys) {
  require_axes(queries, 4, "queries");
  require_axes(keys, 4, "keys");
  require_float(queries);
  require_shape(keys, {queries.dim(0), keys.dim(1), keys.dim(2), queries.dim(3)}, "keys");
  return matmul(queries * head_scale(node, queries),
                swap_last_axes(repeat_heads(keys, queries.dim(1))));
}

Value soft_cap(const OnnxNode& node, Value scores) {
  const double cap = node.real("softcap", 0);
  return cap > 0 ? tanh(scores / cap) * cap : scores;
}

Value weigh(Value probabilities, Value values) {
  require_axes(values, 4, "values");
  require_shape(values, {probabilities.dim(0), values.dim(1), probabilities.dim(3), values.dim(3)},
                "values");
  return matmul(probabilities,
                repeat_heads(cast(values, probabilities.dtype()), probabilities.dim(1)));
}

void ScoreBias::add(Value bias) {
  if (!holds_equal(broadcast_shapes(scores_.shape(), bias.shape()), scores_.shape())) {
    fail("a mask or bias of shape {} does not fit the scores, of shape {}", to_string(bias.shape()),
         to_string(scores_.shape()));
  }
  bias = cast(bias, scores_.dtype());
  total_ = total_ ? total_ + bias : bias;
}

void ScoreBias::allow(Value allowed, double otherwise) {
  add(where(allowed, scalar_like(scores_, 0), otherwise));
}

void ScoreBias::allow_window(Value offset, int64_t before, int64_t after) {
  Graph& graph = scores_.graph();
  const Value queries = unsqueeze(iota(graph, scores_.dim(2)), 1) + per_row(offset);
  const Value ahead = iota(graph, scores_.dim(3)) - queries;
  if (before >= 0) allow(less_equal(-ahead, size_like(ahead, before)));
  if (after >= 0) allow(less_equal(ahead, size_like(ahead, after)));
}

void ScoreBias::allow_between(Value starts, Value ends, double otherwise) {
  const Value keys = iota(scores_.graph(), scores_.dim(3));
  const Value before_end = less(keys, per_row(ends));
  allow(starts ? logical_and(less_equal(per_row(starts), keys), before_end) : before_end,
        otherwise);
}

Value ScoreBias::biased_scores() const { return total_ ? scores_ + total_ : scores_; }

Rotation Rotation::at(Value positions, Value cos_table, Value sin_table, bool interleaved) {
  require_axes(cos_table, 2, "a table of cosines");
  require_shape(sin_table, cos_table.shape(), "a table of sines");
  positions = check_indices(positions, cos_table.dim(0), {.noun = "position", .wraps = false});
  return {gather(cos_table, positions, 0), gather(sin_table, positions, 0), interleaved};
}

Value Rotation::operator()(Value heads) const {
  require_axes(cos, 3, "cosines");
  require_shape(sin, cos.shape(), "sines");
  const Value x = move_axis(heads, 1, 2);  // Usually the order in memory.
  const Dim half = cos.dim(2);
  if (holds_less(x.dim(3), half * 2)) {
    fail("has cosines for {} pairs, but its heads are only {} wide", half.hint(), x.dim(3).hint());
  }
  const Dims shape{x.dim(0), x.dim(1), x.dim(2), half};
  const auto factor = [&](Value table) { return broadcast(unsqueeze(table, 2), shape); };
  const Shape steps{1, 1, 1, interleaved ? 2 : 1};
  const Value real = slice(x, Dims(4), shape, steps);
  const Value imaginary = slice(x, {0, 0, 0, interleaved ? 1 : half}, shape, steps);
  const Value pairs = stack(
      {real * factor(cos) - imaginary * factor(sin), real * factor(sin) + imaginary * factor(cos)},
      interleaved ? 4 : 3);
  Values parts{reshape(pairs, {x.dim(0), x.dim(1), x.dim(2), half * 2})};
  const Dim rest = x.dim(3) - half * 2;
  if (!holds_equal(rest, 0)) parts.push_back(slice_axis(x, 3, half * 2, rest));
  return move_axis(concat(parts, 3), 2, 1);
}

}  // namespace onnxtrain
