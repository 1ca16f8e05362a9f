#pragma once

#include <limits>

#include "ir/op.h"

// Ops for computing only some of a batch's tokens. A token's place counts through the whole batch.
// A packed array has only the tokens at some places, as if they were one long row.
namespace onnxtrain::ops {

// For each boolean vector, the places where it is true. dims: how many there are. If it finds other
// counts, it throws a Surprise that holds them all, under the index kRowCounts.
extern const Op& kPlacesWhere;
constexpr size_t kRowCounts = std::numeric_limits<size_t>::max();

// queries [batch, queries], biases... -> [batch, keys]: in each row, the keys from the first to the
// last that those queries see. ints: whether the keys are queries in turn.
extern const Op& kSeenKeys;

// A key is hidden if its bias lies this far below another's. No score that float32 holds to within
// 1 can make up for that, so the key's probability is exactly zero.
constexpr double kLeastHidingBias = 1e9;

Values places_where(const Values& masks, Dims counts);
// Each bias broadcasts to [batch, heads, queries, keys].
Value seen_keys(Value queries, Value bias);
// The shortest run in each row that has `tokens`, and all that any token of the run sees.
Value with_seen_tokens(Value tokens, const Values& biases);

// Where an array has its tokens: along a batch axis and a length axis, or along one for both.
struct TokenAxes {
  static constexpr int kNone = -1;

  int batch = kNone;
  int length = 0;

  bool operator==(const TokenAxes&) const = default;
  Dim count(const Dims& shape) const { return (batch == kNone ? 1 : shape[batch]) * shape[length]; }
};

Value pack(Value x, TokenAxes axes, Value places);
// An array of `shape` that is zero but at the places.
Value unpack(Value packed, TokenAxes axes, Value places, const Dims& shape);

}  // namespace onnxtrain::ops
