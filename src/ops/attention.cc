#include "ops/attention.h"

#include <cmath>
#include <limits>

#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/packing.h"
#include "ops/random.h"
#include "ops/reduce.h"

namespace onnxtrain::ops {
namespace {

Value swap_heads_and_length(Value x) { return move_axis(x, 1, 2); }

Type result_type(Value heads, Dim width) {
  return {heads.dtype(), {heads.dim(0), heads.dim(2), heads.dim(1), width}};
}

Types infer_attention(const Values& inputs, const Attrs& /*attrs*/) {
  const Value queries = inputs[kQueries];
  const Value values = inputs[kValues];
  require_float(queries);
  common_dtype({queries, inputs[kKeys], values, inputs[kScoreBias]});
  const auto heads = [&](Dim rows, Dim columns) {
    return Dims{queries.dim(0), queries.dim(1), rows, columns};
  };
  require_shape(inputs[kKeys], heads(values.dim(2), queries.dim(3)), "keys");
  require_shape(values, heads(values.dim(2), values.dim(3)), "values");
  if (!is_packed_attention(inputs.size()))
    require_shape(inputs[kScoreBias], heads(queries.dim(2), values.dim(2)), "a bias");
  const Type per_query{queries.dtype(), heads(queries.dim(2), 1)};
  return {result_type(queries, values.dim(3)), per_query, per_query};
}

Types infer_attention_grad(const Values& inputs, const Attrs& attrs) {
  Types types;
  for (const int i : {kQueries, kKeys, kValues}) {
    types.push_back(result_type(inputs[i], inputs[i].dim(3)));
  }
  if (AttentionSettings::from(attrs).gives_bias_gradient)
    types.push_back(inputs[kScoreBias].type());
  return types;
}

// The parts that the two decompositions share.
struct Scores {
  const Values& inputs;
  AttentionSettings settings;
  Value keys = inputs[kKeys] * settings.scale;
  Value biased = matmul(inputs[kQueries], swap_last_axes(keys)) + inputs[kScoreBias];

  Value dropped(Value x) const {
    Dims whole = x.shape();
    if (!settings.all_queries.is(0)) whole[2] = settings.all_queries;
    return dropout_of_part(x, settings.dropout_rate, inputs[kRandomKey], settings.dropout_stream,
                           whole);
  }
};

// Unpacks the inputs for `decompose`, and packs its results.
Values decompose_packed(Values inputs, const Attrs& attrs,
                        Values (*decompose)(const Values&, const Attrs&)) {
  constexpr TokenAxes kOfHeads{0, 2};
  const bool is_gradient = inputs.size() > kInverseTotal;
  const Value places = inputs.back();
  inputs.pop_back();
  const Value bias = inputs[kScoreBias];
  const auto unpacked = [&](Value x) {
    return unpack(x, kOfHeads, places, {bias.dim(0), x.dim(1), bias.dim(2), x.dim(3)});
  };
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (i != kScoreBias && i != kRandomKey) inputs[i] = unpacked(inputs[i]);
  }
  const Value is_present = unpacked(broadcast(scalar_like(bias, 1), {1, 1, places.size(), 1}));
  inputs[kScoreBias] =
      where(equal(swap_last_axes(is_present), 0), -std::numeric_limits<double>::infinity(), bias);
  Values results = decompose(inputs, attrs);
  for (int i = 0; i < 3; ++i)
    results[i] = pack(results[i], is_gradient || i == 0 ? TokenAxes{0, 1} : kOfHeads, places);
  return results;
}

Values decompose_attention(const Values& inputs, const Attrs& attrs) {
  if (is_packed_attention(inputs.size()))
    return decompose_packed(inputs, attrs, decompose_attention);
  const Scores scores{inputs, AttentionSettings::from(attrs)};
  const Value top = reduce_max(scores.biased, {-1});
  const Value masked = equal(top, -std::numeric_limits<double>::infinity());
  const Value shift = where(masked, 0, top);
  const Value powers = exp(scores.biased - shift);
  Value inverse = 1 / reduce_sum(powers, {-1});
  if (scores.settings.masked_rows == MaskedRows::kZero) inverse = where(masked, 0, inverse);
  const Value y = matmul(scores.dropped(powers), inputs[kValues]) * inverse;
  return {swap_heads_and_length(y), shift, inverse};
}

Values decompose_attention_grad(const Values& inputs, const Attrs& attrs) {
  if (is_packed_attention(inputs.size()))
    return decompose_packed(inputs, attrs, decompose_attention_grad);
  const Scores scores{inputs, AttentionSettings::from(attrs)};
  const Value g = inputs[kOutputGrad];
  const Value probabilities = exp(scores.biased - inputs[kShift]) * inputs[kInverseTotal];
  const Value weights = scores.dropped(probabilities);
  const Value grad = weights * matmul(g, swap_last_axes(inputs[kValues])) -
                     probabilities * reduce_sum(g * inputs[kOutput], {-1});
  Values results{matmul(grad, scores.keys),
                 matmul(swap_last_axes(grad), inputs[kQueries]) * scores.settings.scale,
                 matmul(swap_last_axes(weights), g)};
  for (Value& result : results) result = swap_heads_and_length(result);
  if (scores.settings.gives_bias_gradient) results.push_back(grad);
  return results;
}

Values attention_gradient(const Backward& backward) {
  AttentionSettings settings = AttentionSettings::from(backward.attrs());
  settings.gives_bias_gradient = backward.wanted[kScoreBias];
  Values inputs = backward.node.inputs;
  inputs.insert(inputs.begin() + kOutput, {swap_heads_and_length(backward.output()),
                                           swap_heads_and_length(backward.gradient()),
                                           backward.output(1), backward.output(2)});
  Values gradients = backward.node.graph->apply(kAttentionGrad, inputs, settings.to_attrs());
  for (const int i : {kQueries, kKeys, kValues}) gradients[i] = swap_heads_and_length(gradients[i]);
  return gradients;
}

// For so many products across the width of the keys, and of the values.
double attention_flops(const Signature& signature, int with_keys, int with_values) {
  // Packed tokens count as rows of one length.
  const Shape& queries = signature.inputs[kQueries].shape;
  const int64_t rows = std::max<int64_t>(signature.inputs[kScoreBias].shape[0], 1);
  const int64_t keys = signature.inputs[kKeys].shape[2] * queries[0];
  return product_flops(queries[0] * queries[1] * queries[2] * keys / rows,
                       with_keys * signature.inputs[kKeys].shape[3] +
                           with_values * signature.inputs[kValues].shape[3]);
}

Value sample_heads(Sampler& s, const Shape& shape) {
  const int64_t moved = s.pick(1, 3);
  Shape stored = shape;
  std::swap(stored[2], stored[moved]);
  return move_axis(s.floats(stored), moved, 2);
}

// None, one for each query, one for each score, or a causal mask that may hide whole rows.
Value sample_bias(Sampler& s, Value like, const Shape& shape, MaskedRows masked_rows) {
  const int64_t kind = s.pick(0, 3);
  if (kind == 0) return scalar_like(like, 0);
  if (kind == 1) return s.floats({shape[2], 1});
  const Value bias = sample_heads(s, {shape[0], 1, shape[2], shape[3]});
  if (kind == 2) return bias;
  const Value queries = unsqueeze(iota(like.graph(), shape[2]), 1);
  const Value hidden =
      less(masked_rows == MaskedRows::kZero ? queries - 1 : queries, iota(like.graph(), shape[3]));
  return bias + where(hidden, -std::numeric_limits<double>::infinity(), scalar_like(like, 0));
}

struct AttentionSample {
  Values inputs;
  AttentionSettings settings;

  explicit AttentionSample(Sampler& s) {
    Shape scores{2, s.pick(1, 2), s.size(), s.size()};
    const bool is_packed = s.pick(0, 2) == 0;
    if (is_packed) scores[3] = scores[2];
    const int64_t width = s.size();
    settings = {.scale = 1 / std::sqrt(width),
                .masked_rows = static_cast<MaskedRows>(s.pick(0, 1)),
                .dropout_rate = s.pick(0, 1) == 0 ? 0 : 0.3,
                .dropout_stream = s.pick(0, 9)};
    if (s.pick(0, 1) == 0) settings.all_queries = scores[2] + 3;
    inputs = {sample_heads(s, {2, scores[1], scores[2], width}),
              sample_heads(s, {2, scores[1], scores[3], width}),
              sample_heads(s, {2, scores[1], scores[3], s.size()})};
    inputs.push_back(
        broadcast(sample_bias(s, inputs[0], scores, settings.masked_rows), to_dims(scores)));
    inputs.push_back(s.indices({}, 1000));
    if (is_packed) pack_tokens(s, scores[2]);
  }

  // The end of the first row, which may be none of it, and the start of the second.
  void pack_tokens(Sampler& s, int64_t length) {
    const Shape run = axis_range(s.pick(0, length), length + s.pick(1, length));
    const Value places = constant(inputs[0].graph(), Tensor({std::ssize(run)}, run));
    for (const int i : {kQueries, kKeys, kValues}) inputs[i] = pack(inputs[i], {0, 2}, places);
    inputs.push_back(places);
  }
};

}  // namespace

Attrs AttentionSettings::to_attrs() const {
  return {.ints = {static_cast<int64_t>(masked_rows), dropout_stream, int64_t{gives_bias_gradient}},
          .dims = {all_queries},
          .floats = {scale, dropout_rate}};
}

AttentionSettings AttentionSettings::from(const Attrs& attrs) {
  return {attrs.floats[0],    static_cast<MaskedRows>(attrs.ints[0]),
          attrs.floats[1],    attrs.ints[1],
          attrs.ints[2] != 0, attrs.dims[0]};
}

const Op& kAttention = define({
    .name = "attention",
    .infer = infer_attention,
    .gradient = attention_gradient,
    .decompose = decompose_attention,
    .rounds_operands = true,
    .flops = [](const Signature& signature) { return attention_flops(signature, 1, 1); },
    .example = [](Sampler& s) -> Values {
      const AttentionSample sample(s);
      return {attention(sample.inputs, sample.settings)};
    },
});

const Op& kAttentionGrad = define({
    .name = "attention_grad",
    .infer = infer_attention_grad,
    .decompose = decompose_attention_grad,
    .rounds_operands = true,
    .flops = [](const Signature& signature) { return attention_flops(signature, 3, 2); },
    .example =
        [](Sampler& s) {
          auto [inputs, settings] = AttentionSample(s);
          Shape shape = hints(inputs[kQueries].shape());
          shape[3] = inputs[kValues].dim(3).hint();
          inputs.insert(inputs.begin() + kOutput, {sample_heads(s, shape), sample_heads(s, shape)});
          shape[3] = 1;
          inputs.insert(inputs.begin() + kShift, {s.floats(shape, 3, 5), s.floats(shape, 0.1, 1)});
          settings.gives_bias_gradient = s.pick(0, 1) == 0;
          return inputs[0].graph().apply(kAttentionGrad, inputs, settings.to_attrs());
        },
});

Value attention(Values inputs, const AttentionSettings& settings) {
  Graph& graph = inputs[0].graph();
  return swap_heads_and_length(graph.apply(kAttention, std::move(inputs), settings.to_attrs())[0]);
}

}  // namespace onnxtrain::ops
