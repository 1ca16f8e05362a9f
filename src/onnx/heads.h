#pragma once

#include <limits>

#include "onnx/node.h"

// The parts that attention ops are made of. They spell the same chain of small ops as exporters
// do. Heads are [batch, heads, length, width].
namespace onnxtrain {

void require_axes(Value x, int rank, const char* role);

// The positive integer attribute that counts some heads.
int64_t head_count(const OnnxNode& node, std::string_view attribute);

// From [batch, length, heads * width], and back.
Value split_heads(Value x, Dim heads, const char* role);
Value merge_heads(Value x);

// Repeats each head for the group of `heads` that shares it.
Value repeat_heads(Value x, Dim heads);

// `x` after the past one, if there is one.
Value after_past(Value past, Value x);

// Writes `update` into `cache` along `axis`, from each row's own start.
Value write_cache(Value cache, Value update, Value starts, int64_t axis, bool circular);

// The attribute `scale`, or if that is absent or zero, one over the root of the width.
Value head_scale(const OnnxNode& node, Value queries);

// [batch, heads, queries, keys]
Value scaled_scores(const OnnxNode& node, Value queries, Value keys);
// Applies the attribute `softcap`.
Value soft_cap(const OnnxNode& node, Value scores);
Value weigh(Value probabilities, Value values);

// The sum of what is added to the scores. Offsets and lengths are integers, one for each row of
// the batch or one for all.
class ScoreBias {
 public:
  static constexpr double kMasked = -std::numeric_limits<double>::infinity();

  explicit ScoreBias(Value scores) : scores_(scores) {}

  void add(Value bias);
  void allow(Value allowed, double otherwise = kMasked);
  // Each query is at `offset` plus its index among the keys. A negative bound is no bound.
  void allow_window(Value offset, int64_t before, int64_t after);
  void allow_between(Value starts, Value ends, double otherwise = kMasked);

  Value biased_scores() const;

 private:
  Value scores_;
  Value total_;
};

struct Rotation {
  Value cos, sin;  // [batch or 1, length, half of the rotated width]
  bool interleaved;

  // Looks up `positions` in tables that have a row for each.
  static Rotation at(Value positions, Value cos_table, Value sin_table, bool interleaved);

  // Rotates the first elements of each head.
  Value operator()(Value heads) const;
};

}  // namespace onnxtrain
