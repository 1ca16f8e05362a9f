#include "ops/softmax.h"

#include <limits>

#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduce.h"

namespace onnxtrain::ops {
namespace {

Types infer_rows(const Values& inputs, const Attrs& /*attrs*/) {
  require_float(inputs[0]);
  require_rank(inputs[0], 1, "an input");
  return {inputs[0].type()};
}

Values decompose_softmax(const Values& inputs, const Attrs& attrs) {
  const Value top = reduce_max(inputs[0], {-1});
  const Value powers = exp(inputs[0] - top);
  const Value y = powers / reduce_sum(powers, {-1});
  if (static_cast<MaskedRows>(attrs.ints[0]) == MaskedRows::kNaN) return {y};
  return {where(equal(top, -std::numeric_limits<double>::infinity()), 0, y)};
}

Values cross_entropy_gradient(const Backward& backward) {
  const Value logits = backward.input(0);
  // Classes are compared as floats, which vectorises and is exact below 2^24.
  const DType exact = holds_less(logits.dim(-1), 1 << 24) ? DType::kFloat32 : DType::kInt64;
  const Value classes = cast(iota(logits.graph(), logits.dim(-1)), exact);
  const Value labels = cast(unsqueeze(backward.input(1), -1), exact);
  const Value scale = unsqueeze(backward.gradient(), -1);
  const Value probabilities = exp(backward.output(1));
  return {where(equal(classes, labels), probabilities - 1, probabilities) * scale};
}

Value sample_rows(Sampler& sampler) { return sampler.floats({2, sampler.size(), sampler.size()}); }

}  // namespace

const Op& kSoftmax = define({
    .name = "softmax",
    .infer = infer_rows,
    .gradient =
        [](const Backward& backward) {
          return backward.node.graph->apply(kSoftmaxGrad, {backward.output(), backward.gradient()});
        },
    .decompose = decompose_softmax,
    .example = [](Sampler& s) -> Values {
      return {softmax(sample_rows(s), static_cast<MaskedRows>(s.pick(0, 1)))};
    },
});

const Op& kSoftmaxGrad = define({
    .name = "softmax_grad",
    .infer = infer_rows,
    .decompose = [](const Values& inputs, const Attrs&) -> Values {
      const Value y = inputs[0];
      const Value g = inputs[1];
      // A fully masked row is NaN. Where the model hides that, its gradient is zero and stays so.
      const auto times_y = [y](Value gradient) {
        return where(equal(gradient, 0), 0, y * gradient);
      };
      return {times_y(g - reduce_sum(times_y(g), {-1}))};
    },
    .example =
        [](Sampler& s) {
          const Value y = sample_rows(s);
          return y.graph().apply(kSoftmaxGrad, {y, s.floats(hints(y.shape()))});
        },
});

const Op& kLogSoftmax = define({
    .name = "log_softmax",
    .infer = infer_rows,
    .gradient = [](const Backward& backward) -> Values {
      const Value total = reduce_sum(backward.gradient(), {-1});
      return {backward.gradient() - exp(backward.output()) * total};
    },
    .decompose = [](const Values& inputs, const Attrs&) -> Values {
      const Value shifted = inputs[0] - reduce_max(inputs[0], {-1});
      const Value is_top = cast(equal(shifted, 0), shifted.dtype());
      const Value others = reduce_sum(exp(shifted) - is_top, {-1});
      return {shifted - log1p(others + (reduce_sum(is_top, {-1}) - 1))};
    },
    .example = [](Sampler& s) -> Values { return {log_softmax(sample_rows(s))}; },
});

const Op& kCrossEntropy = define({
    .name = "cross_entropy",
    .infer = [](const Values& inputs, const Attrs& attrs) -> Types {
      const Type logits = infer_rows(inputs, attrs)[0];
      const Dims rows(logits.shape.begin(), logits.shape.end() - 1);
      require_shape(inputs[1], rows, "labels");
      return {{logits.dtype, rows}, logits};
    },
    .gradient = cross_entropy_gradient,
    .decompose = [](const Values& inputs, const Attrs&) -> Values {
      const Value log_probabilities = log_softmax(inputs[0]);
      const Value picked = gather_elements(log_probabilities, unsqueeze(inputs[1], -1), -1);
      return {-squeeze(picked, {-1}), log_probabilities};
    },
    .example = [](Sampler& s) -> Values {
      const Value logits = sample_rows(s);
      return {cross_entropy(logits, s.indices({2, logits.dim(1).hint()}, logits.dim(2).hint()))};
    },
});

Value softmax(Value x, MaskedRows masked_rows) {
  return x.graph().apply(kSoftmax, {x}, {.ints = {static_cast<int64_t>(masked_rows)}})[0];
}

Value log_softmax(Value x) { return x.graph().apply(kLogSoftmax, {x})[0]; }

Value cross_entropy(Value logits, Value labels) {
  return logits.graph().apply(kCrossEntropy, {logits, labels})[0];
}

}  // namespace onnxtrain::ops
