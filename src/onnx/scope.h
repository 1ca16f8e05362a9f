#pragma once

#include <unordered_map>

#include "onnx/node.h"

namespace onnxtrain {

struct CustomOp;

// The version of each domain that a model or a function imports. ONNX's own domain is "".
using Opsets = std::map<std::string, int>;

Opsets opsets_of(const ::onnx::ModelProto& model);
Opsets opsets_of(const ::onnx::FunctionProto& function, Opsets inherited);
int opset_for(const ::onnx::NodeProto& node, const Opsets& opsets);

bool is_newer_than_schemas(const ::onnx::NodeProto& node, int opset);

// The model's own function that a node calls, or null.
const ::onnx::FunctionProto* local_function(const Model& model, const ::onnx::NodeProto& node);

// The names that a graph, a subgraph or a function body has defined so far.
class Scope {
 public:
  Scope(const Model& model, Tracing& tracing);

  void define(const std::string& name, Traced value) { names_[name] = std::move(value); }
  Traced look_up(const std::string& name);
  void lower(const ::onnx::NodeProto& node);
  Results call(const ::onnx::GraphProto& subgraph, const Results& arguments);

  // The attribute that a reference in this scope's function stands for, or null.
  const ::onnx::AttributeProto* resolve(const std::string& reference) const;
  int64_t next_stream(const std::string& name);

  const Model& model;
  Tracing& tracing;
  Opsets opsets;

 private:
  explicit Scope(Scope& outer);

  Results apply_as_registered(const ::onnx::NodeProto& proto, Results inputs);
  bool is_in_standard_body() const;
  Results apply(const ::onnx::NodeProto& proto, const OnnxNode& node,
                const std::shared_ptr<const CustomOp>& custom);
  Results call(const ::onnx::FunctionProto& function, const OnnxNode& caller);

  Scope* outer_ = nullptr;
  int depth_ = 0;
  // Set in a function's body, which does not see the outer names.
  const ::onnx::FunctionProto* function_ = nullptr;
  const OnnxNode* caller_ = nullptr;
  std::unordered_map<std::string, Traced> names_;
  std::unordered_map<std::string, int64_t> stream_uses_;
};

}  // namespace onnxtrain
