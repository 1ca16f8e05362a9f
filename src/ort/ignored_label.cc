#include "ort/ignored_label.h"

#include <onnx/onnx_pb.h>

#include "onnx/walk.h"

namespace onnxtrain {

void ignore_label_minus_one(Model& model) {
  visit_all_nodes(*model.proto, [](::onnx::NodeProto& node) {
    if (qualified_op(node) != "SoftmaxCrossEntropyLoss" ||
        std::ranges::count(node.attribute(), "ignore_index", &::onnx::AttributeProto::name) > 0)
      return;
    ::onnx::AttributeProto& ignored = *node.add_attribute();
    ignored.set_name("ignore_index");
    ignored.set_type(::onnx::AttributeProto::INT);
    ignored.set_i(-1);
  });
}

}  // namespace onnxtrain
