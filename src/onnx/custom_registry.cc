#include "onnx/custom_registry.h"

#include <onnx/onnx_pb.h>

#include <mutex>
#include <sstream>

#include "base/error.h"
#include "onnx/gradient_definition.h"
#include "onnx/node.h"
#include "onnx/walk.h"

namespace onnxtrain {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::string, Customization> by_key;
};

// Never destroyed, since a kernel may belong to a library or an interpreter that has gone by then.
Registry& registry() {
  static Registry& instance = *new Registry;
  return instance;
}

::onnx::NodeProto node_for(const std::string& key) {
  const size_t colons = key.find("::");
  if (colons == std::string::npos || colons + 2 == key.size() || key.rfind("::") != colons) {
    fail("'{}' is not an op's key. Write 'domain::OpType', or '::OpType' for an op of ONNX's own",
         key);
  }
  ::onnx::NodeProto node;
  node.set_domain(key.substr(0, colons));
  node.set_op_type(key.substr(colons + 2));
  return node;
}

void check(const std::string& key, const Customization& given) {
  const bool built_in = lowering_rules().contains(qualified_op(node_for(key)));
  if (given.op && built_in) {
    fail("onnxtrain has the op '{}' already. Give the custom op a domain or a name of its own",
         key);
  }
  if (given.op && !given.op->compute) fail("the custom op '{}' has no compute function", key);
  if (!given.stopped_inputs.empty() && *given.stopped_inputs.begin() < 0) {
    fail("'{}' has no input {} to stop the gradient at. Count from 0", key,
         *given.stopped_inputs.begin());
  }
}

constexpr const char* kRecordKey = "onnxtrain.custom_gradients";

// The calls that made what is registered for the gradient of a node's op.
Names calls_for(const ::onnx::NodeProto& node) {
  const Customization custom = customization_of(node);
  Names calls;
  if (custom.gradient)
    calls.push_back(text("register_gradient_definition('{}', ...)", custom_key(node)));
  if (!custom.stopped_inputs.empty()) {
    const Shape inputs(custom.stopped_inputs.begin(), custom.stopped_inputs.end());
    calls.push_back(
        text("register_custom_stop_gradient_edges('{}', {})", custom_key(node), to_string(inputs)));
  }
  return calls;
}

std::set<std::string> calls_for(const Model& model) {
  std::set<std::string> calls;
  visit_all_nodes(*model.proto, [&](const ::onnx::NodeProto& node) {
    for (std::string& call : calls_for(node)) calls.insert(std::move(call));
  });
  return calls;
}

}  // namespace

std::string custom_key(const ::onnx::NodeProto& node) {
  return (node.domain() == "ai.onnx" ? "" : node.domain()) + "::" + node.op_type();
}

Customization customization_of(const ::onnx::NodeProto& node) {
  auto& [mutex, by_key] = registry();
  const std::scoped_lock lock(mutex);
  const auto found = by_key.empty() ? by_key.end() : by_key.find(custom_key(node));
  return found == by_key.end() ? Customization() : found->second;
}

void register_all(const std::map<std::string, Customization>& by_key) {
  for (const auto& [key, given] : by_key) check(key, given);
  const std::scoped_lock lock(registry().mutex);
  for (const auto& [key, given] : by_key) {
    Customization& known = registry().by_key[custom_key(node_for(key))];
    if (given.op) known.op = given.op;
    if (given.gradient) known.gradient = given.gradient;
    if (!given.stopped_inputs.empty()) known.stopped_inputs = given.stopped_inputs;
  }
}

void record_customizations(Model& model) {
  const std::set<std::string> calls = calls_for(model);
  if (calls.empty()) return;
  auto& entry = *model.proto->add_metadata_props();
  entry.set_key(kRecordKey);
  entry.set_value(join(Names(calls.begin(), calls.end()), "\n"));
}

void require_recorded_customizations(const Model& model) {
  for (const auto& entry : model.proto->metadata_props()) {
    if (entry.key() != kRecordKey) continue;
    const std::set<std::string> calls = calls_for(model);
    std::istringstream lines(entry.value());
    for (std::string call; std::getline(lines, call);) {
      if (calls.contains(call)) continue;
      fail(
          "{} was generated after {}, and would train differently without it. Make that call "
          "first, or load the library that makes it",
          model.label, call);
    }
  }
}

void register_custom_op(const std::string& key, CustomOp op) {
  register_all({{key, {.op = std::make_shared<CustomOp>(std::move(op))}}});
}

void register_gradient_definition(const std::string& key, std::string_view nodes) {
  register_all({{key, {.gradient = std::make_shared<GradientDefinition>(key, nodes)}}});
}

void register_custom_stop_gradient_edges(const std::string& key, std::set<int64_t> inputs) {
  check(key, {.stopped_inputs = inputs});
  const std::scoped_lock lock(registry().mutex);
  registry().by_key[custom_key(node_for(key))].stopped_inputs = std::move(inputs);
}

void unregister_custom_op(const std::string& key) {
  const std::scoped_lock lock(registry().mutex);
  registry().by_key.erase(custom_key(node_for(key)));
}

}  // namespace onnxtrain
