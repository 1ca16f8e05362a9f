#pragma once

#include <set>
#include <unordered_map>

#include "onnx/model.h"

namespace onnxtrain {

// One place where a node reads a name.
struct Use {
  ::onnx::NodeProto* node;
  int input;

  bool is(std::string_view op, int position) const;
};

// The uses of each name in the main graph and its subgraphs, in order.
std::unordered_map<std::string, std::vector<Use>> find_uses(Model& model);

// The names that a gradient can reach from `output`, judging by the ops alone.
std::set<std::string> reached_by_gradient(const Model& model, const std::string& output);

}  // namespace onnxtrain
