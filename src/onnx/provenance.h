#pragma once

#include <map>
#include <set>

#include "onnx/model.h"

namespace onnxtrain {

// What a file says about the PyTorch module that it came from. The dynamo exporter leaves
// metadata; the legacy exporter leaves only the names of its nodes.
class Provenance {
 public:
  explicit Provenance(const Model& model);

  bool from_dynamo() const { return from_dynamo_; }
  bool from_legacy_exporter() const { return from_legacy_exporter_; }

  // Whether the dynamo exporter's signature lists a parameter of this name.
  bool is_parameter(const std::string& name) const { return parameters_.contains(name); }
  const std::set<std::string>& parameters() const { return parameters_; }

  // The parameters that an initializer was computed from when the dynamo exporter folded it.
  Names folded_from(const std::string& initializer) const;

  // The parameter that an input of a node stood for in the module, or "" if the file does not say.
  std::string parameter_at(const ::onnx::NodeProto& node, int input) const;

  // The module that made a node, such as "encoder.layer.0.query", or "".
  std::string module_of(const ::onnx::NodeProto& node) const;

 private:
  bool from_dynamo_ = false;
  bool from_legacy_exporter_ = false;
  std::set<std::string> parameters_;
  std::map<std::string, std::string> parameter_of_placeholder_;
  std::map<std::string, Names> folded_from_;
};

}  // namespace onnxtrain
