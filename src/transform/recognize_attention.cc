#include "transform/recognize_attention.h"

#include "ir/rewrite.h"
#include "ops/attention.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/random.h"

namespace onnxtrain {
namespace {

using namespace ops;

bool is_plain_matmul(Value x) {
  return x.is(kMatMul) && x.node().inputs.size() == 2 && x.rank() == 4 && x.operand(1).rank() == 4;
}

// `x` without its constant factor, which goes into `scale`. It may lie under a transpose.
Value unscaled(Value x, double& scale) {
  if (x.is(kTranspose)) return transpose(unscaled(x.operand(0), scale), x.node().attrs.ints);
  if (!x.is(kMul) && !x.is(kDiv)) return x;
  for (const int side : {1, 0}) {
    const std::optional<double> factor = scalar_value(x.operand(side));
    const Value rest = x.operand(1 - side);
    if (!factor || *factor == 0 || rest.rank() != x.rank() || (side == 0 && x.is(kDiv))) continue;
    scale *= x.is(kDiv) ? 1 / *factor : *factor;
    return rest;
  }
  return x;
}

// The dynamo exporter merges the batch and the heads to transpose the keys, which copies them.
Value untransposed(Value x) {
  Value keys;
  Value merged;
  Value swapped;
  const Pattern round_trip{kReshape, {{kTranspose, {{kReshape, {&keys}, &merged}}, &swapped}}};
  const bool found = round_trip.matches(x) && swapped.node().attrs.ints == Shape{0, 2, 1} &&
                     identical(merged.dim(1), x.dim(3)) && identical(merged.dim(2), x.dim(2));
  return found ? reshape(keys, {x.dim(0), x.dim(1), x.dim(3), x.dim(2)}) : swap_last_axes(x);
}

// Whether a dropout draws its numbers in the order of its elements, as the kernel does.
bool draws_in_order(Value x) {
  const Attrs& attrs = x.node().attrs;
  return dropout(x.operand(0), attrs.floats[0], x.operand(1), attrs.ints[0]) == x;
}

// The queries, keys and bias, or nothing.
Values match_scores(Value scores, double& scale) {
  std::vector<std::pair<Value, Value>> readings{{scores, scalar_like(scores, 0)}};
  if (scores.is(kAdd)) {
    readings = {{scores.operand(0), scores.operand(1)}, {scores.operand(1), scores.operand(0)}};
  }
  for (const auto& [scaled, bias] : readings) {
    scale = 1;
    const Value product = unscaled(scaled, scale);
    if (is_plain_matmul(product) && identical(product.shape(), scores.shape())) {
      return {unscaled(product.operand(0), scale),
              untransposed(unscaled(product.operand(1), scale)), broadcast(bias, scores.shape())};
    }
  }
  return {};
}

}  // namespace

Value match_attention(Value y) {
  // The kernel gives each thread whole heads.
  if (!is_plain_matmul(y) || y.dim(1).is(1)) return {};
  AttentionSettings settings;
  Value probabilities = y.operand(0);
  Value random_key = scalar(y.graph(), 0, DType::kInt64);
  if (probabilities.is(kDropout) && draws_in_order(probabilities)) {
    settings.dropout_rate = probabilities.node().attrs.floats[0];
    settings.dropout_stream = probabilities.node().attrs.ints[0];
    random_key = probabilities.operand(1);
    probabilities = probabilities.operand(0);
  }
  if (!probabilities.is(kSoftmax) || holds_equal(probabilities.dim(3), 0)) return {};
  settings.masked_rows = static_cast<MaskedRows>(probabilities.node().attrs.ints[0]);
  const Values parts = match_scores(probabilities.operand(0), settings.scale);
  if (parts.empty()) return {};
  return attention({parts[0], parts[1], y.operand(1), parts[2], random_key}, settings);
}

}  // namespace onnxtrain
