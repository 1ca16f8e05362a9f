#include "ir/rewrite.h"

#include <cmath>

#include "ir/constants.h"
#include "ir/op.h"

namespace onnxtrain {

GraphCopy::GraphCopy(const Graph& source)
    : source_(source), graph_(std::make_unique<Graph>(source.axes())), map_(source.value_count()) {
  for (const Value input : source.inputs()) {
    set(input, graph_->add_input(input.node().attrs.label, input.type()));
  }
}

Values GraphCopy::operator[](const Values& old) const {
  Values values;
  values.reserve(old.size());
  for (const Value value : old) values.push_back(map_[value.id()]);
  return values;
}

void GraphCopy::stand_in_for(const Node& old) {
  if (!is_leaf(old)) graph_->phase = old.phase;
  graph_->origin = old.origin;
}

void GraphCopy::set(const Node& old, const Values& replacements) {
  std::ranges::copy(replacements, map_.begin() + old.first_value);
}

void GraphCopy::keep(const Node& old) {
  stand_in_for(old);
  set(old, graph_->append(*old.op, (*this)[old.inputs], old.attrs, old.types).outputs());
}

std::unique_ptr<Graph> GraphCopy::finish() {
  graph_->outputs = (*this)[source_.outputs];
  graph_->assumptions = (*this)[source_.assumptions];
  if (source_.commit_flag) graph_->commit_flag = (*this)[source_.commit_flag];
  for (const Update& update : source_.updates) {
    graph_->updates.push_back({(*this)[update.state], (*this)[update.value]});
  }
  return std::move(graph_);
}

std::unique_ptr<Graph> rewrite(const Graph& graph, const RewriteRule& rule) {
  GraphCopy copy(graph);
  const std::vector<bool> live = live_nodes(graph, graph.results());
  for (const Node& node : graph.nodes()) {
    if (!live[node.id] || node.op == &kInput) continue;
    copy.stand_in_for(node);
    Values inputs = copy[node.inputs];
    std::optional<Values> outputs = is_leaf(node) ? std::nullopt : rule(node, inputs);
    if (!outputs) outputs = copy.graph().apply(*node.op, std::move(inputs), node.attrs);
    copy.set(node, *outputs);
  }
  return copy.finish();
}

Pattern Pattern::either_order(const Op& op, Pattern a, Pattern b) {
  Pattern pattern(op, {std::move(a), std::move(b)});
  pattern.commutes_ = true;
  return pattern;
}

bool Pattern::matches(Value value) const {
  std::vector<Value*> captured;
  return matches(value, captured);
}

bool Pattern::matches(Value value, std::vector<Value*>& captured) const {
  if (number_) {
    const std::optional<double> found = scalar_value(value);
    return found && std::abs(*found - *number_) <= 2e-7 * std::abs(*number_);
  }
  if (capture_ != nullptr && *capture_ && *capture_ != value) return false;
  if (op_ != nullptr) {
    const Values& inputs = value.node().inputs;
    if (!value.is(*op_) || value.index() != 0 || inputs.size() != operands_.size()) return false;
    if (!operands_match(inputs, captured) &&
        !(commutes_ && operands_match({inputs[1], inputs[0]}, captured))) {
      return false;
    }
  }
  if (capture_ != nullptr && !*capture_) *captured.emplace_back(capture_) = value;
  return true;
}

bool Pattern::operands_match(const Values& inputs, std::vector<Value*>& captured) const {
  const size_t before = captured.size();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (operands_[i].matches(inputs[i], captured)) continue;
    for (; captured.size() > before; captured.pop_back()) *captured.back() = {};
    return false;
  }
  return true;
}

}  // namespace onnxtrain
