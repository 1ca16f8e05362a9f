#include "ort/export/loss_nodes.h"

#include "base/dtype.h"
#include "base/error.h"
#include "ort/export/named_trace.h"
#include "ort/export/ports.h"

namespace onnxtrain {
namespace {

std::string element_losses(NodeWriter& out, LossType type, const std::string& prediction,
                           const std::string& target) {
  if (type == LossType::kBCEWithLogits)
    return out.add("Sub",
                   {out.add("Softplus", {prediction}), out.add("Mul", {prediction, target})});
  const std::string error = out.add("Sub", {prediction, target});
  return type == LossType::kL1 ? out.add("Abs", {error}) : out.add("Mul", {error, error});
}

// The classes are on the last axis, and ONNX's op wants them on the second.
Names as_rows(NodeWriter& out, const Port& scores, const std::string& labels) {
  if (scores.shape->size() == 2) return {scores.name, labels};
  return {out.add("Flatten", {scores.name}, {{"axis", std::ssize(*scores.shape) - 1}}),
          out.add("Reshape", {labels, out.ints({-1})})};
}

}  // namespace

std::string append_loss(Model& model, LossType type, const std::string& prediction,
                        std::string target) {
  if (type < LossType::kMSE || type > LossType::kL1)
    fail("{} is not a LossType. Choose one from 1 to 4", static_cast<int>(type));
  const bool classifies = type == LossType::kCrossEntropy;
  const Port predicted = trace_named(model, {{prediction}}).port(prediction);
  if (!is_float(*predicted.dtype) || (classifies && predicted.shape->empty())) {
    fail("'{}' is {}, which this loss cannot take. Choose another tensor with loss_input_names",
         prediction, predicted.type_text());
  }
  if (target.empty()) target = classifies ? "labels" : "target";
  if (target == prediction)
    fail(
        "'{}' is both the prediction and the target. Name another target second in "
        "loss_input_names",
        target);
  if (!has_tensor(model, target)) {
    const std::vector<Port::Axis> shape(predicted.shape->begin(),
                                        predicted.shape->end() - (classifies ? 1 : 0));
    add_input(model, {target, classifies ? DType::kInt64 : *predicted.dtype, shape});
  }

  NodeWriter out(model, "onnx::");
  std::string loss = out.fresh("loss");
  if (classifies) {
    // ONNX Runtime 1.19 writes the log-probabilities whether or not they have a name.
    out.add_as({loss, out.fresh("log_prob")}, "SoftmaxCrossEntropyLoss",
               as_rows(out, predicted, target));
  } else {
    out.add_as({loss}, "ReduceMean", {element_losses(out, type, prediction, target)},
               {{"keepdims", 0}});
  }
  add_output(model, {loss, predicted.dtype, std::vector<Port::Axis>()});
  return loss;
}

}  // namespace onnxtrain
