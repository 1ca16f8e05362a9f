#include "ops/random.h"

#include "onnx/node.h"
#include "ops/elementwise.h"
#include "ops/movement.h"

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

const bool kAdded = add_lowerings({{"Dropout", lower_dropout}});

}  // namespace
}  // namespace onnxtrain
