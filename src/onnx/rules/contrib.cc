#include "base/error.h"
#include "onnx/activations.h"
#include "onnx/heads.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/norm.h"
#include "ops/reduce.h"
#include "ops/validate.h"

// The fused layers that ONNX Runtime's optimizer leaves in a model. Having no schema here, they
// check their own inputs.
namespace onnxtrain {
namespace {

using namespace ops;

constexpr double kDefaultEpsilon = 1e-12;

// Adds an optional input along the last axis.
Value plus_bias(const OnnxNode& node, int index, Value x) {
  if (!node.has_input(index)) return x;
  require_rank(x, 1, "an input");
  require_shape(node.input(index), {x.dim(-1)}, "a bias");
  return x + node.input(index);
}

Results lower_gelu(const OnnxNode& node) { return {gelu(plus_bias(node, 1, node.input(0)))}; }

Results lower_fast_gelu(const OnnxNode& node) {
  return {approximate_gelu(plus_bias(node, 1, node.input(0)))};
}

Results lower_quick_gelu(const OnnxNode& node) {
  return {node.input(0) * sigmoid(node.input(0) * node.real("alpha", 1.702))};
}

Results lower_fused_matmul(const OnnxNode& node) {
  const auto operand = [&](int index, const std::string& letter) {
    Value x = node.input(index);
    if (node.flag("transBatch" + letter)) {
      require_rank(x, 3, "a batch of matrices");
      x = move_axis(x, 0, -2);
    }
    return node.flag("trans" + letter) && x.rank() > 1 ? swap_last_axes(x) : x;
  };
  return {matmul(operand(0, "A"), operand(1, "B")) * node.real("alpha", 1)};
}

Value as_standard_op(const OnnxNode& node, std::string_view op) {
  return lowering_rules().at(op).lower(node)[0].tensor;
}

Results lower_fused_gemm(const OnnxNode& node) {
  node.ignore("beta");  // Where there is no C.
  const Value y = as_standard_op(node, "Gemm");
  if (!node.has("activation")) return {y};
  Activation activation = find_activation(node.string("activation"));
  if (node.has("activation_alpha")) activation.alpha = node.real("activation_alpha");
  for (const char* second : {"activation_beta", "activation_gamma"}) {
    if (node.has(second)) activation.beta = node.real(second);
  }
  return {activation(y)};
}

Results lower_fused_conv(const OnnxNode& node) {
  node.ignore("kernel_shape");
  Value y = as_standard_op(node, "Conv");
  if (node.has_input(3)) {
    require_shape(node.input(3), y.shape(), "a summand");
    y = y + node.input(3);
  }
  if (!node.has("activation")) return {y};
  Activation activation = find_activation(node.string("activation"));
  const std::vector<double> parameters = node.reals("activation_params");
  if (!parameters.empty()) activation.alpha = parameters[0];
  if (parameters.size() > 1) activation.beta = parameters[1];
  return {activation(y)};
}

Value skip_sum(const OnnxNode& node, int bias) {
  const Value x = node.input(0);
  require_rank(x, 1, "an input");
  // The bias comes first, so that it joins the matmul that makes x.
  return plus_bias(node, bias, x) + broadcast(node.input(1), x.shape());
}

Value normalized(const OnnxNode& node, Value x, int scale) {
  const Value bias =
      node.has_input(scale + 1) ? node.input(scale + 1) : broadcast(scalar_like(x, 0), {x.dim(-1)});
  return layer_norm(x, node.input(scale), bias, node.real("epsilon", kDefaultEpsilon));
}

Value inverse_root_mean_square(const OnnxNode& node, Value x) {
  return 1 / sqrt(reduce_mean(x * x, {-1}) + node.real("epsilon", kDefaultEpsilon));
}

Results lower_skip_layer_norm(const OnnxNode& node) {
  const Value sum = skip_sum(node, 4);
  const Value mean = reduce_mean(sum, {-1});
  return {normalized(node, sum, 2), mean, inverse_root_mean_square(node, sum - mean), sum};
}

Results lower_skip_rms_norm(const OnnxNode& node) {
  const Value sum = skip_sum(node, 3);
  const Value inverse = inverse_root_mean_square(node, sum);
  return {rms_norm(sum, node.input(2), node.real("epsilon", kDefaultEpsilon)),
          full_like(inverse, 0), inverse, sum};
}

Value embed(Value table, Value ids, const char* noun) {
  require_axes(table, 2, "an embedding table");
  return gather(table, check_indices(ids, table.dim(0), {.noun = noun, .wraps = false}), 0);
}

// How many tokens of each row are not padding.
Value mask_index(const OnnxNode& node) {
  node.ignore("mask_index_type");
  const Value ids = node.input(0);
  if (!node.has_input(7)) return broadcast(scalar(node.graph(), 0, DType::kInt32), {ids.dim(0)});
  require_shape(node.input(7), ids.shape(), "a mask");
  return squeeze(reduce_sum(cast(equal(node.input(7), 1), DType::kInt32), {1}), {1});
}

Results lower_embed_layer_norm(const OnnxNode& node) {
  const Value ids = node.input(0);
  require_axes(ids, 2, "token ids");
  if (node.has_input(1) != node.has_input(4)) {
    fail("needs both segment ids and their embedding table, or neither");
  }
  Value sum = embed(node.input(2), ids, "token id");
  const Value positions = node.has_input(8) ? node.input(8) : iota(node.graph(), ids.dim(1));
  sum = sum + broadcast(embed(node.input(3), positions, "position"), sum.shape());
  if (node.has_input(1)) {
    sum = sum + broadcast(embed(node.input(4), node.input(1), "segment id"), sum.shape());
  }
  return {normalized(node, sum, 5), mask_index(node), sum};
}

const bool kAdded = add_lowerings({
    {"com.microsoft.BiasGelu", lower_gelu},
    {"com.microsoft.EmbedLayerNormalization", lower_embed_layer_norm},
    {"com.microsoft.FastGelu", lower_fast_gelu},
    {"com.microsoft.FusedConv", lower_fused_conv},
    {"com.microsoft.FusedGemm", lower_fused_gemm},
    {"com.microsoft.FusedMatMul", lower_fused_matmul},
    {"com.microsoft.Gelu", lower_gelu},
    {"com.microsoft.QuickGelu", lower_quick_gelu},
    {"com.microsoft.SkipLayerNormalization", lower_skip_layer_norm},
    {"com.microsoft.SkipSimplifiedLayerNormalization", lower_skip_rms_norm},
});

}  // namespace
}  // namespace onnxtrain
