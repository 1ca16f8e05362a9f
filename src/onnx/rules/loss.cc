#include "onnx/node.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/labels.h"
#include "ops/movement.h"
#include "ops/reduce.h"
#include "ops/softmax.h"

// ONNX's losses. Their own function bodies would keep several copies of the scores.
namespace onnxtrain {
namespace {

using namespace ops;

// ORT's internal forms take it as an input.
std::optional<int64_t> ignored_label(const OnnxNode& node) {
  if (node.has_input(3)) return static_cast<int64_t>(compute_known(node.input(3)).item());
  return node.has("ignore_index") ? std::optional(node.integer("ignore_index")) : std::nullopt;
}

// `losses_of` takes the scores, with their classes last, and the checked labels.
Value reduced_loss(const OnnxNode& node, Value (*losses_of)(Value scores, Value labels)) {
  require_rank(node.input(0), 2, "scores");
  const Value scores = move_axis(node.input(0), 1, -1);
  require_shape(node.input(1), {scores.shape().begin(), scores.shape().end() - 1}, "labels");
  if (node.has_input(2)) require_shape(node.input(2), {scores.dim(-1)}, "class weights");
  const Labels labels(node.input(1), scores, node.optional_input(2), ignored_label(node));
  const Value losses = where(labels.kept, losses_of(scores, labels.indices) * labels.weights, 0);
  const std::string reduction = node.choice("reduction", {"mean", "sum", "none"});
  if (reduction != "mean") return reduction == "sum" ? sum_all(losses) : losses;
  // As in ONNX Runtime, a batch whose labels are all ignored has a loss of zero.
  const Value total = labels.total_weight();
  return sum_all(losses) / where(equal(total, 0), 1, total);
}

Results lower_cross_entropy(const OnnxNode& node) {
  node.ignore("output_type");
  const Value loss = reduced_loss(node, cross_entropy);
  return {loss, move_axis(log_softmax(move_axis(node.input(0), 1, -1)), -1, 1)};
}

Results lower_likelihood(const OnnxNode& node) {
  return {reduced_loss(node, [](Value scores, Value labels) {
    return -squeeze(gather_elements(scores, unsqueeze(labels, -1), -1), {-1});
  })};
}

const bool kAdded = add_lowerings({
    {"NegativeLogLikelihoodLoss", lower_likelihood},
    {"SoftmaxCrossEntropyLoss", lower_cross_entropy},
    {"com.microsoft.NegativeLogLikelihoodLossInternal", lower_likelihood},
    {"com.microsoft.SoftmaxCrossEntropyLossInternal", lower_cross_entropy},
});

}  // namespace
}  // namespace onnxtrain
