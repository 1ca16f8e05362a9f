#include "base/error.h"
#include "onnx/heads.h"
#include "onnx/weights.h"
#include "ops/checks.h"
#include "ops/conv.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/movement.h"

// ONNX's LinearAttention, and the causal convolution that comes before it in a model.
namespace onnxtrain {
namespace {

using namespace ops;

// Each token as a row: [batch, heads, 1, width].
Values tokens_of(Value heads) { return unstack(unsqueeze(heads, 3), 2); }

// A gate for each token, with one number for each head or each element of the keys, or nothing.
Values gate_tokens(const OnnxNode& node, int index, bool needed, Value keys, const char* role) {
  if (node.has_input(index) != needed) {
    fail("its update_rule {} {}", needed ? "needs" : "does not take", role);
  }
  if (!needed) return {};
  const Value gate = node.input(index);
  require_axes(gate, 3, role);
  const Value heads = split_heads(gate, holds_equal(gate.dim(2), 1) ? 1 : keys.dim(1), role);
  const bool by_element = index == 4 && !holds_equal(heads.dim(3), 1);
  require_shape(heads, {keys.dim(0), heads.dim(1), keys.dim(2), by_element ? keys.dim(3) : 1},
                role);
  return tokens_of(heads);
}

// The state after each token, unrolled, which pins the length.
Values states_after(const OnnxNode& node, Value state, Value keys, Value values) {
  const std::string rule = node.string("update_rule", "gated_delta");
  if (rule != "linear" && rule != "gated" && rule != "delta" && rule != "gated_delta") {
    fail("update_rule is '{}', but must be linear, gated, delta or gated_delta", rule);
  }
  const Values decays = gate_tokens(node, 4, rule.starts_with("gated"), keys, "a decay");
  const Values rates = gate_tokens(node, 5, rule.ends_with("delta"), keys, "a beta");
  const Values key = tokens_of(keys);
  const Values value = tokens_of(values);
  Values states;
  for (size_t t = 0; t < key.size(); ++t) {
    if (!decays.empty()) state = state * exp(swap_last_axes(decays[t]));
    const Value written = rates.empty() ? value[t] : rates[t] * (value[t] - matmul(key[t], state));
    state = states.emplace_back(state + swap_last_axes(key[t]) * written);
  }
  return states;
}

Results lower_linear_attention(const OnnxNode& node) {
  node.ignore("chunk_size");
  const int64_t key_heads = head_count(node, "kv_num_heads");
  const int64_t heads =
      node.integer("v_num_heads", 0) != 0 ? head_count(node, "v_num_heads") : key_heads;
  Value queries = split_heads(node.input(0), head_count(node, "q_num_heads"), "queries");
  queries = repeat_heads(queries, max(queries.dim(1), heads));
  const Value keys = repeat_heads(split_heads(node.input(1), key_heads, "keys"), heads);
  const Value values = split_heads(node.input(2), heads, "values");
  const Dim batch = queries.dim(0);
  const Dim length = queries.dim(2);
  require_shape(keys, {batch, heads, length, queries.dim(3)}, "keys");
  require_shape(values, {batch, heads, length, values.dim(3)}, "values");
  const Dims shape{batch, heads, keys.dim(3), values.dim(3)};
  const Value initial = node.has_input(3) ? node.input(3) : broadcast(scalar_like(keys, 0), shape);
  require_shape(initial, shape, "a past state");

  const Values states = states_after(node, initial, keys, values);
  if (states.empty()) {
    return {broadcast(scalar_like(keys, 0), {batch, 0, queries.dim(1) * values.dim(3)}), initial,
            slice_axis(unsqueeze(initial, 1), 1, 0, 0)};
  }
  const Values query = tokens_of(queries * head_scale(node, queries));
  Values outputs;
  for (size_t t = 0; t < states.size(); ++t) {
    outputs.push_back(matmul(query[t], repeat_heads(states[t], queries.dim(1))));
  }
  return {merge_heads(concat(outputs, 2)), states.back(), stack(states, 1)};
}

Results lower_causal_conv(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value weights = node.input(1);
  require_axes(x, 3, "an input");
  require_axes(weights, 3, "weights");
  require_shape(weights, {x.dim(1), 1, weights.dim(2)}, "weights");
  const int64_t taps = weights.dim(2).pin();
  const int64_t dilation = node.integer("dilation", 1);
  if (taps < 1 || dilation < 1 || dilation > std::numeric_limits<int32_t>::max() / taps) {
    fail("cannot convolve with {} taps that are {} apart", taps, dilation);
  }
  const std::string activation = node.string("activation", "none");
  if (activation != "none" && activation != "silu" && activation != "swish") {
    fail("the activation is '{}', but must be none, silu or swish", activation);
  }
  const Dims history{x.dim(0), x.dim(1), (taps - 1) * dilation};
  const Value past = node.has_input(3) ? node.input(3) : broadcast(scalar_like(x, 0), history);
  require_shape(past, history, "a past state");
  if (holds_equal(x.size(), 0)) return {x, past};

  const Value whole = concat({past, x}, 2);
  const Window window{.kernel = {taps},
                      .strides = {1},
                      .dilations = {dilation},
                      .padding = {0},
                      .input = {whole.dim(2)},
                      .output = {x.dim(2)},
                      .groups = x.dim(1).pin()};
  const Value y = swap_last_axes(conv(swap_last_axes(whole), transpose(weights, kernel_order(3)),
                                      node.optional_input(2), window));
  return {activation == "none" ? y : y * sigmoid(y), slice_axis(whole, 2, x.dim(2), history[2])};
}

const bool kAdded = add_lowerings({
    {"CausalConvWithState", lower_causal_conv},
    {"LinearAttention", lower_linear_attention},
});

}  // namespace
}  // namespace onnxtrain
