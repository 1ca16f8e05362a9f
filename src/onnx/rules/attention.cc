#include "base/error.h"
#include "onnx/heads.h"
#include "onnx/tensors.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/softmax.h"

// ONNX's attention, with its rotary embedding and its cache. ONNX's own function bodies would give
// NaN gradients for fully masked rows.
namespace onnxtrain {
namespace {

using namespace ops;

// Nothing is computed in less than float32.
Value in_softmax_precision(const OnnxNode& node, Value scores) {
  const bool wide = dtype_from_onnx(node.integer("softmax_precision", 0)) == DType::kFloat64;
  return wide ? cast(scores, DType::kFloat64) : scores;
}

// Since opset 24, a mask that is too short hides the keys past its end.
Value mask_as_bias(const OnnxNode& node, Value scores) {
  const Value mask = node.input(3);
  const Value masked = scalar_like(scores, ScoreBias::kMasked);
  const Value bias =
      mask.dtype() == DType::kBool ? where(mask, 0, masked) : cast(mask, scores.dtype());
  if (bias.rank() == 0 || !holds_less(bias.dim(-1), scores.dim(3)) ||
      (node.opset() < 24 && holds_equal(bias.dim(-1), 1))) {
    return bias;
  }
  Dims rest = bias.shape();
  rest.back() = scores.dim(3) - bias.dim(-1);
  return concat({bias, broadcast(masked, rest)}, -1);
}

int64_t window_size(const OnnxNode& node, std::string_view attribute) {
  const int64_t size = node.integer(attribute, -1);
  if (size < -1) fail("{} is {}, but must be -1 for no limit, or more", attribute, size);
  return size;
}

Value masked_scores(const OnnxNode& node, Value scores) {
  ScoreBias bias(scores);
  if (node.has_input(3)) bias.add(mask_as_bias(node, scores));
  Value offset = sizes(node.graph(), {node.has_input(4) ? node.input(4).dim(2) : 0}, {});
  if (node.has_input(6)) {
    if (node.has_input(4)) fail("takes either nonpad_kv_seqlen or a past state, but has both");
    require_shape(node.input(6), {scores.dim(0)}, "nonpad_kv_seqlen");
    bias.allow_between({}, node.input(6));
    offset = node.input(6) - size_like(node.input(6), scores.dim(2));
  }
  const int64_t after = window_size(node, "right_window_size");
  bias.allow_window(offset, window_size(node, "left_window_size"),
                    node.flag("is_causal") ? 0 : after);
  return bias.biased_scores();
}

Results lower_attention(const OnnxNode& node) {
  const bool merged = node.input(0).rank() == 3;
  const auto heads = [&](int index, std::string_view count, const char* role) {
    if (merged) return split_heads(node.input(index), head_count(node, count), role);
    require_axes(node.input(index), 4, role);
    return node.input(index);
  };
  if (node.has_input(4) != node.has_input(5))
    fail("needs both past_key and past_value, or neither");
  const Value keys = after_past(node.optional_input(4), heads(1, "kv_num_heads", "keys"));
  const Value values = after_past(node.optional_input(5), heads(2, "kv_num_heads", "values"));

  // In the order that qk_matmul_output_mode counts.
  Values stages{scaled_scores(node, heads(0, "q_num_heads", "queries"), keys)};
  stages.push_back(soft_cap(node, stages.back()));
  stages.push_back(masked_scores(node, stages.back()));
  stages.push_back(
      cast(softmax(in_softmax_precision(node, stages.back()), MaskedRows::kZero), keys.dtype()));
  const int64_t shown = node.integer("qk_matmul_output_mode", 0);
  if (shown < 0 || shown > 3) fail("qk_matmul_output_mode is {}, but must be from 0 to 3", shown);
  const Value y = weigh(stages.back(), values);
  return {merged ? merge_heads(y) : y, keys, values, stages[shown]};
}

Value modified(const OnnxNode& node, std::string_view attribute, Value x) {
  if (!node.has(attribute)) return x;
  const Results results = node.call(attribute, {x});
  if (results.size() != 1 || !results[0].tensor) fail("its {} must give one tensor", attribute);
  require_shape(results[0].tensor, x.shape(), "a subgraph's result");
  return results[0].tensor;
}

Results lower_flex_attention(const OnnxNode& node) {
  const Value scores =
      in_softmax_precision(node, scaled_scores(node, node.input(0), node.input(1)));
  const Value probabilities = softmax(modified(node, "score_mod", scores), MaskedRows::kZero);
  const Value y = weigh(modified(node, "prob_mod", probabilities), node.input(2));
  return {cast(y, node.input(0).dtype())};
}

Results lower_rotary_embedding(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value heads = x.rank() == 4 ? x : split_heads(x, head_count(node, "num_heads"), "an input");
  const bool interleaved = node.flag("interleaved");
  const Rotation rotate =
      node.has_input(3) ? Rotation::at(node.input(3), node.input(1), node.input(2), interleaved)
                        : Rotation{node.input(1), node.input(2), interleaved};
  const Value y = rotate(heads);
  const int64_t given = node.integer("rotary_embedding_dim", 0);
  const Dim width = given != 0 ? given : heads.dim(3);
  if (!holds_equal(rotate.cos.dim(2) * 2, width)) {
    fail("rotates {} elements of each head, but has cosines for {} pairs", width.hint(),
         rotate.cos.dim(2).hint());
  }
  return {x.rank() == 4 ? y : merge_heads(y)};
}

Results lower_tensor_scatter(const OnnxNode& node) {
  const Value cache = node.input(0);
  const int64_t axis = checked_axis(node.integer("axis", -2), cache.rank());
  if (axis == 0) fail("cannot write along axis 0, which is the batch");
  const std::string mode = node.string("mode", "linear");
  if (mode != "linear" && mode != "circular") {
    fail("the mode is '{}', but must be linear or circular", mode);
  }
  const Value starts = node.has_input(2)
                           ? node.input(2)
                           : broadcast(scalar(node.graph(), 0, DType::kInt64), {cache.dim(0)});
  return {write_cache(cache, node.input(1), starts, axis, mode == "circular")};
}

const bool kAdded = add_lowerings({
    {"Attention", lower_attention},
    {"RotaryEmbedding", lower_rotary_embedding},
    {"TensorScatter", lower_tensor_scatter},
    {"ai.onnx.preview.FlexAttention", lower_flex_attention},
});

}  // namespace
}  // namespace onnxtrain
