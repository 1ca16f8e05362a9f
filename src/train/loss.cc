#include "train/loss.h"

#include <cmath>

#include "base/error.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/labels.h"
#include "ops/movement.h"
#include "ops/reduce.h"
#include "ops/softmax.h"
#include "ops/validate.h"

namespace onnxtrain {
namespace {

using namespace ops;

// Whether two shapes differ at most by axes of size one, so that a reshape aligns them.
bool aligns(Dims a, Dims b) {
  if (holds_equal(a, b)) return true;
  for (Dims* shape : {&a, &b}) std::erase_if(*shape, [](Dim size) { return holds_equal(size, 1); });
  return holds_equal(a, b);
}

Dims without(Dims shape, int64_t axis) {
  shape.erase(shape.begin() + axis);
  return shape;
}

Value vector_like(Value like, const std::vector<double>& numbers) {
  return constant(like.graph(), Tensor({std::ssize(numbers)}, numbers).to(like.dtype()));
}

Value count_true(Value truths) { return sum_all(cast(truths, DType::kFloat32)); }

// Classes come second for images and last for sequences. The model fixes their number, so
// an axis that varies is not theirs, and beyond that the target's shape tells.
int64_t find_class_axis(const Loss& loss, Value logits, Value target) {
  if (loss.class_axis) return checked_axis(*loss.class_axis, logits.rank());
  const int64_t last = logits.rank() - 1;
  if (last <= 1 || is_causal_lm(loss)) return last;
  Shape candidates{1, last};
  const auto keep_if_any = [&](const auto& suits) {
    if (std::ranges::any_of(candidates, suits)) std::erase_if(candidates, std::not_fn(suits));
  };
  keep_if_any(
      [&](int64_t axis) { return logits.dim(axis).is_constant() && !logits.dim(axis).is(1); });
  const auto fits = [&](int64_t axis) {
    return aligns(without(logits.shape(), axis), target.shape());
  };
  keep_if_any(fits);
  // A target that fits neither way gets the caller's message.
  if (candidates.size() == 2 && (fits(1) || aligns(logits.shape(), target.shape()))) {
    fail(
        "the classes of the output {} could lie along axis 1 or axis {}. Say which with class_axis",
        to_string(logits.shape()), last);
  }
  return candidates.back();
}

// `logits` have their classes last here and below.
LossTerms cross_entropy_of_labels(const Loss& loss, Value logits, Value given,
                                  Value class_weights) {
  const Labels labels(given, logits, class_weights, loss.ignore_index);
  Value losses = cross_entropy(logits, labels.indices) * labels.weights;
  if (loss.label_smoothing > 0) {
    const Value all = class_weights ? log_softmax(logits) * class_weights : log_softmax(logits);
    losses = losses * (1 - loss.label_smoothing) -
             squeeze(reduce_mean(all, {-1}), {-1}) * loss.label_smoothing;
  }
  const Value is_right = equal(squeeze(arg_max(logits, -1), {-1}), labels.indices);
  return {sum_all(where(labels.kept, losses, 0)), labels.total_weight(),
          count_true(logical_and(labels.kept, is_right)), count_true(labels.kept)};
}

LossTerms cross_entropy_of_probabilities(const Loss& loss, Value logits, Value given,
                                         Value class_weights) {
  const Value uniform = loss.label_smoothing / size_like(logits, logits.dim(-1));
  Value mass = given * (1 - loss.label_smoothing) + uniform;
  if (class_weights) mass = mass * class_weights;
  const Value rows = size_like(logits, flatten(logits, -1).dim(0));
  // A class with no probability adds nothing, even if its logit is minus infinity.
  return {-sum_all(where(equal(mass, 0), 0, mass * log_softmax(logits))), rows,
          count_true(equal(arg_max(logits, -1), arg_max(given, -1))), rows};
}

LossTerms cross_entropy_loss(const Loss& loss, Value prediction, Value target) {
  require_rank(prediction, 1, "an output");
  const int64_t axis = find_class_axis(loss, prediction, target);
  const Value logits = move_axis(prediction, axis, -1);
  if (holds_less(logits.dim(-1), 2)) {
    fail(
        "the output {} has one class, so its loss is always zero. Use bce_with_logits for yes or "
        "no, or mse for a number",
        to_string(prediction.shape()));
  }
  const Value class_weights =
      loss.class_weights.empty() ? Value() : vector_like(logits, loss.class_weights);
  if (class_weights) require_shape(class_weights, {logits.dim(-1)}, "class_weights");

  const Dims rows = without(prediction.shape(), axis);
  if (aligns(rows, target.shape()))
    return cross_entropy_of_labels(loss, logits, reshape(target, rows), class_weights);
  if (!aligns(prediction.shape(), target.shape())) {
    fail("the target {} does not fit the output {}. Give class indices {} or probabilities {}",
         to_string(target.shape()), to_string(prediction.shape()), to_string(hints(rows)),
         to_string(hints(prediction.shape())));
  }
  const Value probabilities =
      check_probabilities(cast(reshape(target, prediction.shape()), logits.dtype()));
  return cross_entropy_of_probabilities(loss, logits, move_axis(probabilities, axis, -1),
                                        class_weights);
}

// A target that only broadcasts against the output would train on every pair of rows.
Value aligned_target(Value prediction, Value target) {
  if (!aligns(prediction.shape(), target.shape())) {
    fail("the target {} does not fit the output {}. Give it the output's shape",
         to_string(target.shape()), to_string(prediction.shape()));
  }
  return cast(reshape(target, prediction.shape()), prediction.dtype());
}

LossTerms mean_of(Value losses) { return {sum_all(losses), size_like(losses, losses.size())}; }

LossTerms mse_loss(const Loss& /*loss*/, Value prediction, Value target) {
  const Value difference = prediction - aligned_target(prediction, target);
  return mean_of(difference * difference);
}

LossTerms l1_loss(const Loss& /*loss*/, Value prediction, Value target) {
  return mean_of(abs(prediction - aligned_target(prediction, target)));
}

LossTerms bce_loss(const Loss& loss, Value logits, Value target) {
  target = check_probabilities(aligned_target(logits, target));
  Value positive = target;
  if (!loss.pos_weight.empty()) {
    const Value weights = vector_like(logits, loss.pos_weight);
    if (loss.pos_weight.size() > 1)
      require_shape(weights, {with_rank(logits, 1).dim(-1)}, "pos_weight");
    positive = target * weights;
  }
  LossTerms terms = mean_of(positive * softplus(-logits) + (1 - target) * softplus(logits));
  terms.correct = count_true(equal(less(0, logits), less(0.5, target)));
  terms.counted = terms.weight;
  return terms;
}

using LossBuilder = LossTerms (*)(const Loss&, Value, Value);

LossBuilder builder_for(const Loss& loss) {
  if (is_cross_entropy(loss)) return cross_entropy_loss;
  if (loss.name == "mse") return mse_loss;
  if (loss.name == "l1") return l1_loss;
  return loss.name == "bce_with_logits" ? bce_loss : nullptr;
}

}  // namespace

bool is_built_in(const Loss& loss) { return builder_for(loss) != nullptr; }

void check_loss(const Loss& loss) {
  const bool has_class_settings = loss.class_axis || !loss.class_weights.empty() ||
                                  loss.label_smoothing != 0 ||
                                  loss.ignore_index != Loss().ignore_index;
  if (has_class_settings && builder_for(loss) != cross_entropy_loss) {
    fail(
        "class_axis, class_weights, ignore_index and label_smoothing are for cross_entropy, not "
        "'{}'",
        loss.name);
  }
  if (!loss.pos_weight.empty() && builder_for(loss) != bce_loss)
    fail("pos_weight is for bce_with_logits, not '{}'", loss.name);
  if (!(loss.label_smoothing >= 0 && loss.label_smoothing <= 1)) {
    fail("label_smoothing is {}, but must be from 0 to 1", loss.label_smoothing);
  }
  for (const std::vector<double>* weights : {&loss.class_weights, &loss.pos_weight}) {
    for (const double weight : *weights) {
      if (!std::isfinite(weight) || weight < 0)
        fail("a loss weight is {}, but must be finite and not negative", weight);
    }
  }
}

LossTerms build_loss(const Loss& loss, Value prediction, Value target) {
  prediction.graph().origin = std::make_shared<std::string>(text("the loss '{}'", loss.name));
  try {
    if (!is_float(prediction.dtype())) {
      fail(
          "the output is {}, which has no gradient. Choose the scores that it is made from with "
          "output",
          to_string(prediction.type()));
    }
    if (is_built_in(loss)) return builder_for(loss)(loss, prediction, target);
    if (!holds_equal(prediction.size(), 1)) {
      fail(
          "it has shape {}, but a loss is one number. Reduce it in the model, or choose a built-in "
          "loss",
          to_string(prediction.shape()));
    }
    return {reshape(prediction, {}), scalar_like(prediction, 1)};
  } catch (const Error& error) {
    fail("{}: {}", *prediction.graph().origin, error.what());
  }
}

}  // namespace onnxtrain
