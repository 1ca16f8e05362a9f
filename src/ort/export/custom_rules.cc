#include <onnx/onnx_pb.h>

#include "onnx/custom_nodes.h"
#include "onnx/walk.h"
#include "ops/custom.h"
#include "ort/export/rules.h"

namespace onnxtrain {
namespace {

// A custom op in a gradient definition stays one, for the runtime to supply.
Names write_custom(NodeWriter& out, const Node& node, const Names& present) {
  const ::onnx::NodeProto& source = source_of_custom(node);
  Names inputs;
  auto next = present.begin();
  for (const std::string& name : source.input()) inputs.push_back(name.empty() ? "" : *next++);
  Names outputs;
  for (int i = 0; i < source.output_size(); ++i) outputs.push_back(out.fresh(source.op_type()));
  *out.add_as(outputs, qualified_op(source), inputs).mutable_attribute() = source.attribute();
  return outputs;
}

}  // namespace

ExportRules custom_rules() { return {{&ops::kCustom, write_custom}}; }

}  // namespace onnxtrain
