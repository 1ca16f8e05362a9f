#include "base/error.h"
#include "ir/constants.h"
#include "onnx/node.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduce.h"

namespace onnxtrain {
namespace {

using namespace ops;

// The list "keys" or "values", from whichever attribute holds it.
Value numbers_in(const OnnxNode& node, const std::string& list) {
  if (node.has(list + "_tensor")) return node.tensor(list + "_tensor").tensor;
  if (node.has(list + "_int64s")) {
    const Shape numbers = node.ints(list + "_int64s");
    return constant(node.graph(), Tensor({std::ssize(numbers)}, numbers));
  }
  const std::vector<double> numbers = node.reals(list + "_floats");
  if (numbers.empty()) fail("its {} are not numbers. Encode strings before the model", list);
  return constant(node.graph(), Tensor({std::ssize(numbers)}, numbers).to(DType::kFloat32));
}

Value default_beside(const OnnxNode& node, Value values) {
  if (node.has("default_tensor")) return reshape(node.tensor("default_tensor").tensor, {1});
  const Tensor number = is_float(values.dtype())
                            ? Tensor({1}, std::vector{node.real("default_float", 0)})
                            : Tensor({1}, Shape{node.integer("default_int64", -1)});
  return constant(node.graph(), number.to(values.dtype()));
}

// Of equal keys, the last counts. NaN equals NaN.
Results label_encoder(const OnnxNode& node) {
  const Value keys = numbers_in(node, "keys");
  const Value values = numbers_in(node, "values");
  if (!holds_equal(keys.shape(), values.shape()))
    fail("it has {} keys but {} values", keys.size().hint(), values.size().hint());
  const Value x = unsqueeze(node.input(0), -1);
  const Value matches = logical_or(equal(x, keys), logical_and(is_nan(x), is_nan(keys)));
  const Value places = where(matches, iota(node.graph(), keys.size()) + 1, 0);
  const Value place = reshape(reduce_max(places, {x.rank() - 1}), node.input(0).shape());
  return {gather(concat({default_beside(node, values), values}, 0), place, 0)};
}

const bool kAdded = add_lowerings({{"ai.onnx.ml.LabelEncoder", label_encoder}});

}  // namespace
}  // namespace onnxtrain
