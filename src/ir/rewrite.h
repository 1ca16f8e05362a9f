#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "ir/graph.h"

namespace onnxtrain {

// Builds a new graph from an old one, and remembers what became of each old value.
class GraphCopy {
 public:
  // The new graph starts with the same inputs.
  explicit GraphCopy(const Graph& source);

  Graph& graph() { return *graph_; }
  Value operator[](Value old) const { return map_[old.id()]; }
  Values operator[](const Values& old) const;

  // Makes new nodes take the phase and origin of `old`.
  void stand_in_for(const Node& old);
  void set(Value old, Value replacement) { map_[old.id()] = replacement; }
  void set(const Node& old, const Values& replacements);

  // Appends `old` as it is, reading what became of its inputs.
  void keep(const Node& old);

  // Carries over the outputs, assumptions, updates and commit flag.
  std::unique_ptr<Graph> finish();

 private:
  const Graph& source_;
  std::unique_ptr<Graph> graph_;
  Values map_;
};

// Given an old node and its inputs in the new graph: its new outputs, or nothing to keep it.
using RewriteRule = std::function<std::optional<Values>(const Node& old, const Values& inputs)>;

// One sweep over the live nodes.
std::unique_ptr<Graph> rewrite(const Graph& graph, const RewriteRule& rule);

// A tree of ops to look for in a graph.
class Pattern {
 public:
  // Any value. It is stored in `*capture`, or must equal what the same match stored there.
  Pattern(Value* capture) : capture_(capture) {}  // NOLINT(*-explicit-*): patterns nest tersely.
  // A scalar constant, as closely as float32 holds it.
  Pattern(double number) : number_(number) {}  // NOLINT(*-explicit-*)
  // An op on these operands. With `capture`, its result is stored too.
  Pattern(const Op& op, std::vector<Pattern> operands, Value* capture = nullptr)
      : op_(&op), operands_(std::move(operands)), capture_(capture) {}

  // An op on two operands in either order.
  static Pattern either_order(const Op& op, Pattern a, Pattern b);

  // On failure, the captures are as they were.
  bool matches(Value value) const;

 private:
  bool matches(Value value, std::vector<Value*>& captured) const;
  bool operands_match(const Values& inputs, std::vector<Value*>& captured) const;

  const Op* op_ = nullptr;
  std::vector<Pattern> operands_;
  bool commutes_ = false;
  Value* capture_ = nullptr;
  std::optional<double> number_;
};

}  // namespace onnxtrain
