#include "transform/outline.h"

#include <unordered_map>

#include "ir/op.h"

namespace onnxtrain {

void outline(GraphCopy& copy, std::span<const Node* const> members, const std::vector<int>& uses,
             const Op& op, Dims dims) {
  auto body = std::make_shared<Graph>(copy.graph().axes());
  std::unordered_map<int, Value> inside;
  std::unordered_map<int, int> inside_uses;
  Values inputs;
  for (const Node* member : members) {
    Values operands;
    for (const Value input : member->inputs) {
      if (!inside.contains(input.id())) {
        inside[input.id()] = body->add_input("", input.type());
        inputs.push_back(copy[input]);
      }
      operands.push_back(inside[input.id()]);
      ++inside_uses[input.id()];
    }
    body->origin = member->origin;
    const Node& added = body->append(*member->op, operands, member->attrs, member->types);
    for (const Value output : added.outputs())
      inside[member->first_value + output.index()] = output;
  }

  Values escaping;
  for (const Node* member : members) {
    for (const Value output : member->outputs()) {
      // One that nothing reads still needs a place.
      if (uses[output.id()] > 0 && uses[output.id()] == inside_uses[output.id()]) continue;
      escaping.push_back(output);
      body->outputs.push_back(inside[output.id()]);
    }
  }
  copy.stand_in_for(*members.back());
  const Attrs attrs{.dims = std::move(dims), .body = body};
  const Node& group = copy.graph().append(op, inputs, attrs, op.infer(inputs, attrs));
  for (int i = 0; i < std::ssize(escaping); ++i) copy.set(escaping[i], group.output(i));
}

}  // namespace onnxtrain
