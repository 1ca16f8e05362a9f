#include "base/error.h"
#include "onnx/heads.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/norm.h"
#include "ops/softmax.h"
#include "ops/validate.h"

// ONNX Runtime's own attention ops. Having no schema here, they check their own inputs.
namespace onnxtrain {
namespace {

using namespace ops;

void refuse_if(bool used, std::string_view feature) {
  if (used) {
    fail("{} is not supported. Train the model from before ONNX Runtime optimized it", feature);
  }
}

void refuse_inputs(const OnnxNode& node, int first, int last, std::string_view feature) {
  for (int i = first; i < last; ++i) {
    refuse_if(node.has_input(i), text("input {} ({})", i, feature));
  }
}

struct Heads {
  Value queries, keys, values;
};

// Cuts the last axis into parts of these widths.
Values split_widths(Value x, const Dims& widths, const char* role) {
  require_rank(x, 1, role);
  Dims shape = x.shape();
  shape.back() = widths[0] + widths[1] + widths[2];
  require_shape(x, shape, role);
  return {slice_axis(x, -1, 0, widths[0]), slice_axis(x, -1, widths[0], widths[1]),
          slice_axis(x, -1, widths[0] + widths[1], widths[2])};
}

// Lengths; ends and then starts; or zeros and ones for each key, or for each query and key.
void add_padding_mask(const OnnxNode& node, Value mask, Dim batch, ScoreBias& bias) {
  const double filter = node.real("mask_filter_value", -10000);
  if (!mask) return;
  if (mask.rank() == 2 || mask.rank() == 3) {
    bias.allow(unsqueeze(less(0, mask.rank() == 2 ? unsqueeze(mask, 1) : mask), 1), filter);
  } else if (holds_equal(mask.shape(), {batch})) {
    bias.allow_between({}, mask, filter);
  } else {
    refuse_if(!holds_equal(mask.shape(), {batch * 2}),
              "a mask of shape " + to_string(mask.shape()));
    bias.allow_between(slice_axis(mask, 0, batch, batch), slice_axis(mask, 0, 0, batch), filter);
  }
}

// What Attention and MultiHeadAttention share. Gives the output, and the keys and values used.
Results attend(const OnnxNode& node, const Heads& heads, const Heads& past, int mask_input) {
  const Value keys = after_past(past.keys, heads.keys);
  const Value values = after_past(past.values, heads.values);
  const Value scores = scaled_scores(node, heads.queries, keys);
  ScoreBias bias(scores);
  add_padding_mask(node, node.optional_input(mask_input), scores.dim(0), bias);
  if (node.has_input(5)) bias.add(node.input(5));
  if (node.flag("unidirectional")) {
    bias.allow_window(sizes(node.graph(), {past.keys ? past.keys.dim(2) : 0}, {}), -1, 0);
  }
  return {merge_heads(weigh(softmax(bias.biased_scores(), MaskedRows::kZero), values)), keys,
          values};
}

// Part `index` of an axis that stacks several arrays.
Value unpack(Value packed, int64_t axis, int64_t index) {
  return squeeze(slice_axis(packed, axis, index, 1), {axis});
}

Results lower_attention(const OnnxNode& node) {
  refuse_if(node.flag("do_rotary"), "do_rotary");
  node.ignore("rotary_embedding_dim");
  refuse_if(node.flag("past_present_share_buffer"), "past_present_share_buffer");
  refuse_inputs(node, 6, node.input_count(), "a shared cache");
  require_axes(node.input(0), 3, "an input");
  require_axes(node.input(1), 2, "weights");
  Value projected = matmul(node.input(0), node.input(1));
  if (node.has_input(2)) {
    require_shape(node.input(2), {projected.dim(2)}, "a bias");
    projected = projected + node.input(2);
  }
  const Shape given = node.ints("qkv_hidden_sizes", Shape(3, projected.dim(2).pin() / 3));
  if (given.size() != 3 || std::ranges::min(given) < 1 ||
      std::ranges::max(given) > projected.dim(2).pin()) {
    fail("cannot cut weights {} into widths {}", to_string(node.input(1).shape()),
         to_string(given));
  }
  const Values parts = split_widths(projected, to_dims(given), "a projection");
  const int64_t count = head_count(node, "num_heads");
  const Heads heads{split_heads(parts[0], count, "queries"), split_heads(parts[1], count, "keys"),
                    split_heads(parts[2], count, "values")};
  Heads past;
  if (node.has_input(4)) {
    require_axes(node.input(4), 5, "a past state");
    past = {{}, unpack(node.input(4), 0, 0), unpack(node.input(4), 0, 1)};
  }
  const Results results = attend(node, heads, past, 3);
  if (!node.wants_output(1)) return {results[0]};
  return {results[0], stack({results[1].tensor, results[2].tensor}, 0)};
}

// Queries, keys or values from [batch, length, heads, parts, width].
Value unpack_heads(Value packed, int64_t parts, int64_t index) {
  require_shape(packed, {packed.dim(0), packed.dim(1), packed.dim(2), parts, packed.dim(4)},
                "a packed input");
  return merge_heads(move_axis(unpack(packed, 3, index), 2, 1));
}

Heads multi_head_inputs(const OnnxNode& node) {
  const Value first = node.input(0);
  Values parts;
  if (first.rank() == 5) {
    parts = {unpack_heads(first, 3, 0), unpack_heads(first, 3, 1), unpack_heads(first, 3, 2)};
  } else if (node.input(1).rank() == 5) {
    parts = {first, unpack_heads(node.input(1), 2, 0), unpack_heads(node.input(1), 2, 1)};
  } else {
    parts = {first, node.input(1), node.input(2)};
  }
  Dims widths;
  for (const Value part : parts) {
    require_rank(part, 3, "queries, keys and values");
    widths.push_back(part.rank() == 4 ? part.dim(1) * part.dim(3) : part.dim(2));
  }
  if (node.has_input(3)) require_axes(node.input(3), 1, "a bias");
  const Values biases =
      node.has_input(3) ? split_widths(node.input(3), widths, "a bias") : Values();
  const auto heads = [&](int index, const char* role) {
    // Keys and values that are already in heads come from a cache, and have their bias.
    if (index > 0 && parts[index].rank() == 4) return parts[index];
    return split_heads(biases.empty() ? parts[index] : parts[index] + biases[index],
                       head_count(node, "num_heads"), role);
  };
  return {heads(0, "queries"), heads(1, "keys"), heads(2, "values")};
}

Results lower_multi_head_attention(const OnnxNode& node) {
  refuse_inputs(node, 8, node.input_count(), "a shared cache");
  refuse_if(node.wants_output(3), "the output qk");
  if (node.has_input(6) != node.has_input(7))
    fail("needs both past_key and past_value, or neither");
  return attend(node, multi_head_inputs(node), {{}, node.optional_input(6), node.optional_input(7)},
                4);
}

// [batch or 1, length] positions that count up from each start.
Value positions_from(Value starts, Dim length) {
  return reshape(cast(starts, DType::kInt64), {starts.size(), 1}) + iota(starts.graph(), length);
}

Results lower_rotary_embedding(const OnnxNode& node) {
  refuse_if(node.flag("is_packed_batching"), "is_packed_batching");
  refuse_if(node.real("scale", 1) != 1, "a scale");
  const Value x = node.input(0);
  require_rank(x, 3, "an input");
  Value table = node.input(2);
  require_axes(table, 2, "a table of cosines");
  const int64_t width = node.integer("rotary_embedding_dim", 0);
  if (width != 0 && !holds_equal(table.dim(1) * 2, width)) {
    fail("rotates {} elements of each head, but has cosines for {} pairs", width,
         table.dim(1).hint());
  }
  const Dim count = node.integer("num_heads", 0) != 0
                        ? head_count(node, "num_heads")
                        : floor_div(x.dim(2), max(table.dim(1) * 2, 1));
  const Value heads = x.rank() == 4 ? x : split_heads(x, count, "an input");
  const Value ids = node.input(1);
  const Value positions = ids.rank() == 2 ? ids : positions_from(ids, heads.dim(2));
  const Value y = Rotation::at(positions, table, node.input(3), node.flag("interleaved"))(heads);
  return {x.rank() == 4 ? y : merge_heads(y)};
}

// The cache may be longer than its contents, and each row of the batch has its own length.
class GroupQueryAttention {
 public:
  explicit GroupQueryAttention(const OnnxNode& node) : node_(node), heads_(inputs()) {
    const Dims total = node.sizes_input(6);
    if (total.size() != 1 || holds_less(total[0], length())) {
      fail("total_sequence_length must be one number, and at least the {} new tokens",
           length().hint());
    }
    total_ = total[0];
    is_prompt_ = holds_equal(total_, length());
    const Value last = reshape(node.input(5), {heads_.queries.dim(0)});
    // A row with no tokens at all has -1.
    lengths_ = check_indices(cast(last, DType::kInt64) + 1, total_ + 1,
                             {.noun = "seqlens_k + 1 =", .wraps = false});
    // A prompt is padded on the right. Later tokens follow those in the cache.
    starts_ = is_prompt_ ? scalar_like(lengths_, 0) : lengths_ - size_like(lengths_, length());
  }

  Results lower() const {
    const Value keys = cached(3, positioned(heads_.keys, 15, "k_norm_epsilon"));
    const Value values = cached(4, heads_.values);
    const auto filled = [&](Value cache) { return slice_axis(cache, 2, 0, total_); };
    const Value queries = positioned(heads_.queries, 14, "q_norm_epsilon");
    const Value scores = masked(soft_cap(node_, scaled_scores(node_, queries, filled(keys))));
    return {merge_heads(weigh(probabilities(scores), filled(values))), keys, values};
  }

 private:
  Dim length() const { return heads_.queries.dim(2); }

  Heads inputs() const {
    const int64_t count = head_count(node_, "num_heads");
    const int64_t shared = head_count(node_, "kv_num_heads");
    if (node_.has_input(1)) {
      return {split_heads(node_.input(0), count, "queries"),
              split_heads(node_.input(1), shared, "keys"),
              split_heads(node_.input(2), shared, "values")};
    }
    const Value all = split_heads(node_.input(0), count + 2 * shared, "a packed input");
    return {slice_axis(all, 1, 0, count), slice_axis(all, 1, count, shared),
            slice_axis(all, 1, count + shared, shared)};
  }

  // Normalised and rotated, where the node asks for that.
  Value positioned(Value x, int norm_input, std::string_view epsilon_name) const {
    const double epsilon = node_.real(epsilon_name, node_.real("qk_norm_epsilon", 1e-6));
    if (node_.has_input(norm_input)) x = rms_norm(x, node_.input(norm_input), epsilon);
    const bool interleaved = node_.flag("rotary_interleaved");
    if (!node_.flag("do_rotary")) return x;
    Value positions = positions_from(starts_, length());
    if (node_.has_input(9)) {
      positions = node_.input(9);
      if (is_prompt_) {
        positions = positions_from(unpack(reshape(positions, {positions.size()}), 0, 0), length());
      }
    }
    return Rotation::at(positions, node_.input(7), node_.input(8), interleaved)(x);
  }

  Value cached(int past_input, Value x) const {
    require_shape(x, {heads_.queries.dim(0), x.dim(1), length(), x.dim(3)}, "keys and values");
    const Value past = is_prompt_ ? node_.optional_input(past_input) : node_.input(past_input);
    if (past) require_axes(past, 4, "a past state");
    Dims shape = x.shape();
    shape[2] = past ? max(total_, past.dim(2)) : total_;
    const auto padded = [&](Value part) { return pad(part, Dims(4), shape, Shape(4, 1)); };
    if (is_prompt_) return padded(x);
    require_shape(past, {x.dim(0), x.dim(1), past.dim(2), x.dim(3)}, "a past state");
    return write_cache(padded(past), x, starts_, 2, /*circular=*/false);
  }

  Value masked(Value scores) const {
    ScoreBias bias(scores);
    if (node_.has_input(10)) bias.add(node_.input(10));
    bias.allow_between({}, lengths_);
    // The window's size counts the query itself.
    const int64_t window = node_.integer("local_window_size", -1);
    bias.allow_window(starts_, window > 0 ? window - 1 : -1, node_.flag("causal", true) ? 0 : -1);
    return bias.biased_scores();
  }

  // A sink is one more score in each row, with no value behind it.
  Value probabilities(Value scores) const {
    if (node_.integer("smooth_softmax", 0) != 1 && !node_.has_input(11)) {
      return softmax(scores, MaskedRows::kZero);
    }
    const Value sink = node_.has_input(11) ? reshape(node_.input(11), {scores.dim(1), 1, 1})
                                           : scalar_like(scores, 0);
    const Value column = broadcast(sink, {scores.dim(0), scores.dim(1), scores.dim(2), 1});
    return slice_axis(softmax(concat({scores, column}, 3)), 3, 0, scores.dim(3));
  }

  const OnnxNode& node_;
  Heads heads_;
  Dim total_;
  bool is_prompt_;
  Value lengths_;
  Value starts_;
};

Results lower_group_query_attention(const OnnxNode& node) {
  for (const char* attribute : {"k_quant_type", "v_quant_type"}) {
    refuse_if(node.string(attribute, "NONE") != "NONE", "a quantized cache");
  }
  node.ignore("kv_cache_bit_width");
  refuse_inputs(node, 12, 14, "a quantized cache's scale");
  refuse_inputs(node, 16, node.input_count(), "a padded chunk's lengths");
  refuse_if(node.flag("sliding_window_cache"), "sliding_window_cache");
  refuse_if(node.flag("qk_output") && node.wants_output(3), "qk_output");
  return GroupQueryAttention(node).lower();
}

const bool kAdded = add_lowerings({
    {"com.microsoft.Attention", lower_attention},
    {"com.microsoft.GroupQueryAttention", lower_group_query_attention},
    {"com.microsoft.MultiHeadAttention", lower_multi_head_attention},
    {"com.microsoft.RotaryEmbedding", lower_rotary_embedding},
});

}  // namespace
}  // namespace onnxtrain
