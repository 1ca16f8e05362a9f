#pragma once

#include <string_view>

#include "onnx/model.h"

namespace onnxtrain {

// A gradient written as ONNX nodes over I(i), O(i), GO(i) and GI(i), as ONNX Runtime spells it.
class GradientDefinition {
 public:
  // ONNX's number for the element type of each input and output; zero for an absent one.
  struct ElementTypes {
    std::vector<int> inputs, outputs;
  };

  // Throws if the JSON is not such a list of nodes.
  GradientDefinition(const std::string& key, std::string_view json);

  // Adds the nodes to `graph`, with the attributes that they take from `forward` and its types.
  void instantiate(const ::onnx::NodeProto& forward, const ElementTypes& types,
                   ::onnx::GraphProto& graph) const;

 private:
  struct Nodes;

  std::shared_ptr<const Nodes> nodes_;
};

}  // namespace onnxtrain
