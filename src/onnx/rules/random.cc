#include "ops/random.h"

#include <numbers>

#include "onnx/narrow_types.h"
#include "onnx/node.h"
#include "onnx/tensors.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduce.h"

// ONNX's random ops. Their own `seed` attributes are ignored: the run's seed decides.
namespace onnxtrain {
namespace {

using namespace ops;

Results lower_dropout(const OnnxNode& node) {
  const Tracing& tracing = node.tracing();
  const Value x = node.input(0);
  const bool training = tracing.mode == Tracing::Mode::kAsWritten
                            ? node.has_input(2) && node.ints_input(2) != Shape{0}
                            : tracing.mode == Tracing::Mode::kTrain;
  const double rate = !training           ? 0
                      : node.has_input(1) ? compute_known(node.input(1)).item()
                                          : node.real("ratio", 0.5);
  const int64_t stream = node.random_stream();
  const Value y = dropout(x, rate, tracing.random_key, stream);
  if (!node.wants_output(1)) return {y};
  const Value kept = rate == 0 ? broadcast(scalar(x.graph(), 1, DType::kBool), x.shape())
                               : less_equal(rate, uniform(tracing.random_key, stream, x.shape()));
  return {y, node.opset() < 10 ? cast(kept, x.dtype()) : kept};
}

Value draw(const OnnxNode& node, const Dims& shape) {
  return uniform(node.tracing().random_key, node.random_stream(), shape);
}

Value draw_uniform(const OnnxNode& node, const Dims& shape) {
  const double low = node.real("low", 0);
  return draw(node, shape) * (node.real("high", 1) - low) + low;
}

// The Box-Muller transform.
Value draw_normal(const OnnxNode& node, const Dims& shape) {
  const Value radius = sqrt(-2 * log(1 - draw(node, shape)));
  return radius * cos(draw(node, shape) * (2 * std::numbers::pi)) * node.real("scale", 1) +
         node.real("mean", 0);
}

template <auto kDraw>
Results of_shape(const OnnxNode& node) {
  return {typed(kDraw(node, to_dims(node.ints("shape"))),
                node.integer("dtype", onnx_number(DType::kFloat32)))};
}

template <auto kDraw>
Results like_input(const OnnxNode& node) {
  return {typed(kDraw(node, node.input(0).shape()), node.integer("dtype", node.element_type(0)))};
}

Value draw_bernoulli(const OnnxNode& node, const Dims& shape) {
  return less(cast(draw(node, shape), node.input(0).dtype()), node.input(0));
}

// The class whose log-probability is greatest after Gumbel noise is a sample.
Results lower_multinomial(const OnnxNode& node) {
  const Value logits = unsqueeze(node.input(0), 1);
  const Value noise =
      -log(-log(draw(node, {logits.dim(0), node.integer("sample_size", 1), logits.dim(-1)})));
  return {typed(squeeze(arg_max(logits + cast(noise, logits.dtype()), -1), {-1}),
                node.integer("dtype", onnx_number(DType::kInt32)))};
}

const bool kAdded = add_lowerings({
    {"Bernoulli", like_input<draw_bernoulli>},
    {"Dropout", lower_dropout},
    {"Multinomial", lower_multinomial},
    {"RandomNormal", of_shape<draw_normal>},
    {"RandomNormalLike", like_input<draw_normal>},
    {"RandomUniform", of_shape<draw_uniform>},
    {"RandomUniformLike", like_input<draw_uniform>},
});

}  // namespace
}  // namespace onnxtrain
