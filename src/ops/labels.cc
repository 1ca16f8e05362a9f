#include "ops/labels.h"

#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduce.h"
#include "ops/validate.h"

namespace onnxtrain::ops {

Labels::Labels(Value given, Value scores, Value class_weights, std::optional<int64_t> ignored) {
  given = cast(given, is_float(given.dtype()) ? DType::kFloat64 : DType::kInt64);
  indices = check_indices(given, scores.dim(-1), {"label", /*wraps=*/false, ignored});
  kept = ignored ? logical_not(equal(given, static_cast<double>(*ignored)))
                 : broadcast(scalar(given.graph(), 1, DType::kBool), given.shape());
  weights = class_weights ? gather(class_weights, indices, 0) : scalar_like(scores, 1);
}

Value Labels::total_weight() const { return sum_all(cast(kept, weights.dtype()) * weights); }

}  // namespace onnxtrain::ops
