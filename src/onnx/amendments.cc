#include "onnx/amendments.h"

#include <onnx/onnx_pb.h>

#include "ops/detach.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/softmax.h"

namespace onnxtrain {
namespace {

using namespace ops;

Value without_gradient_for_row(Value rows, Value indices, int64_t row) {
  const Value is_padding = equal(cast(indices, DType::kInt64), static_cast<double>(row));
  return where(unsqueeze(is_padding, -1), detach(rows), rows);
}

}  // namespace

Results Amendments::lower(const ::onnx::NodeProto& node, Results inputs, Tracing& tracing,
                          const std::function<Results(Results)>& lower_plainly) const {
  const std::string name = node.output().empty() ? "" : node.output(0);
  for (int i = 0; i < std::ssize(inputs) && !detached_inputs.empty(); ++i) {
    if (inputs[i].tensor && detached_inputs.contains({name, i}))
      inputs[i].tensor = detach(inputs[i].tensor);
  }
  const Value indices = padding_rows.contains(name) ? inputs.at(1).tensor : Value();

  const Tracing::Mode mode = tracing.mode;
  if (evaluating.contains(name)) tracing.mode = Tracing::Mode::kEvaluate;
  Results outputs = lower_plainly(std::move(inputs));
  tracing.mode = mode;

  if (indices)
    outputs[0].tensor = without_gradient_for_row(outputs[0].tensor, indices, padding_rows.at(name));
  if (zeroes_masked_rows && node.op_type() == "Softmax" && outputs[0].tensor.is(kSoftmax))
    outputs[0].tensor = softmax(outputs[0].tensor.operand(0), MaskedRows::kZero);
  return outputs;
}

}  // namespace onnxtrain
