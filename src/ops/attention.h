#pragma once

#include "ir/op.h"
#include "ops/softmax.h"

// dropout(softmax(scale * queries keys^T + bias)) values, without storing the scores: the backward
// pass computes them again. Its results are [batch, length, heads, width], the order in which the
// layers around it want them.
namespace onnxtrain::ops {

enum AttentionInput : uint8_t {
  kQueries,    // [batch, heads, queries, width]
  kKeys,       // [batch, heads, keys, width]
  kValues,     // [batch, heads, keys, value width]
  kScoreBias,  // [batch, heads, queries, keys], usually a broadcast.
  kRandomKey,
  // The rest are for kAttentionGrad only.
  kOutput,  // [batch, heads, queries, value width]
  kOutputGrad,
  kShift,  // [batch, heads, queries, 1]. A probability is exp(score - shift) * inverse total.
  kInverseTotal,
};

// For packed tokens, both ops have their places as a last input, and the batch of every array but
// the bias is one. In each row of the bias's batch the places must be one run, and those tokens
// then see only each other.
inline bool is_packed_attention(size_t input_count) {
  return input_count == kRandomKey + 2 || input_count == kInverseTotal + 2;
}

extern const Op& kAttention;  // -> output, shift, inverse total. Only the first carries a gradient.
// Gives the gradients of the queries, keys and values, and if asked that of the bias.
extern const Op& kAttentionGrad;

struct AttentionSettings {
  double scale = 1;
  MaskedRows masked_rows = MaskedRows::kNaN;
  double dropout_rate = 0;
  int64_t dropout_stream = 0;
  bool gives_bias_gradient = false;
  // Unless it is zero, the queries are the first of so many, and dropout draws as for them all.
  Dim all_queries = 0;

  double dropout_gain() const { return dropout_rate < 1 ? 1 / (1 - dropout_rate) : 0; }
  Attrs to_attrs() const;
  static AttentionSettings from(const Attrs& attrs);
};

// Takes the first five inputs, and gives [batch, heads, queries, value width].
Value attention(Values inputs, const AttentionSettings& settings);

}  // namespace onnxtrain::ops
