#include "train/kept_nodes.h"

#include <onnx/onnx_pb.h>

#include "base/error.h"
#include "onnx/walk.h"
#include "train/patterns.h"

namespace onnxtrain {
namespace {

std::set<std::string> matching_nodes(const Names& patterns, const char* option,
                                     std::span<const Model* const> models) {
  std::set<std::string> origins;
  for (const std::string& pattern : patterns) {
    bool found = false;
    for (const Model* model : models) {
      visit_all_nodes(*model->proto, [&](const ::onnx::NodeProto& node) {
        if (!matches(pattern,
                     {node.op_type(), node.name(), node.output().empty() ? "" : node.output(0)}))
          return;
        origins.insert(describe(node));
        found = true;
      });
    }
    if (!found) {
      fail(
          "'{}' in {} matches no node of {}. Give an op type, or a pattern for the name of a node "
          "or of its output",
          pattern, option, models[0]->label);
    }
  }
  return origins;
}

}  // namespace

StepOptions with_kept_nodes(StepOptions options, std::span<const Model* const> models) {
  const std::set<std::string> kept = matching_nodes(options.keep_float32, "keep_float32", models);
  const std::set<std::string> exempt = matching_nodes(options.keep_16_bit, "keep_16_bit", models);
  options.keep_float32.clear();
  options.keep_16_bit.clear();
  std::ranges::set_difference(kept, exempt, std::back_inserter(options.keep_float32));
  return options;
}

}  // namespace onnxtrain
