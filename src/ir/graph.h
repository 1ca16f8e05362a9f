#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "ir/dim.h"
#include "onnxtrain/tensor.h"

namespace onnxtrain {

class Graph;
struct Node;
struct Op;

struct Type {
  DType dtype = DType::kFloat32;
  Dims shape;
};

using Types = std::vector<Type>;

// One output of a node. A default Value is absent; as a gradient, that means zero.
class Value {
 public:
  Value() = default;
  Value(const Node* node, int index) : node_(node), index_(index) {}

  explicit operator bool() const { return node_ != nullptr; }
  bool operator==(const Value&) const = default;

  const Node& node() const { return *node_; }
  int index() const { return index_; }
  // Counts from zero within the graph, for tables indexed by value.
  int id() const;
  Graph& graph() const;
  bool is(const Op& op) const;
  // An input of the node that makes this value.
  Value operand(int position) const;

  const Type& type() const;
  DType dtype() const { return type().dtype; }
  const Dims& shape() const { return type().shape; }
  int rank() const { return static_cast<int>(shape().size()); }
  // A negative axis counts from the end. Throws if there is no such axis.
  Dim dim(int64_t axis) const;
  Dim size() const { return product(shape()); }

 private:
  const Node* node_ = nullptr;
  int index_ = 0;
};

using Values = std::vector<Value>;

// An op's settings. Each op documents which of these it uses.
struct Attrs {
  Shape ints;
  Dims dims;
  std::vector<double> floats;
  DType dtype = DType::kFloat32;
  std::string label;
  Tensor tensor;
  std::shared_ptr<const Graph> body;
};

// Nodes are in order of phase. Phases share no computed node by accident, so what the backward
// pass keeps from the forward pass is exactly what the gradient rules ask for.
enum class Phase : uint8_t { kForward, kBackward, kCommit };

// Where a node came from, in the user's terms, such as "node '/fc/Gemm' (Gemm)".
using Origin = std::shared_ptr<const std::string>;

struct Node {
  const Op* op = nullptr;
  Values inputs;
  Attrs attrs;
  Types types;
  Phase phase = Phase::kForward;
  Origin origin;
  Graph* graph = nullptr;
  int id = 0;
  int first_value = 0;

  Value output(int index = 0) const { return {this, index}; }
  Values outputs() const;
};

inline int Value::id() const { return node_->first_value + index_; }
inline Graph& Value::graph() const { return *node_->graph; }
inline bool Value::is(const Op& op) const { return node_->op == &op; }
inline Value Value::operand(int position) const { return node_->inputs[position]; }
inline const Type& Value::type() const { return node_->types[index_]; }

// A new value for an input that holds state, written in the commit phase.
struct Update {
  Value state;
  Value value;
};

// Computes a value on the data being traced. Its second argument counts the earlier such calls.
using Peek = std::function<Tensor(Value value, size_t index)>;

// A program in single-assignment form. Nodes are only appended, each after its inputs, and a
// pass makes a new graph.
class Graph {
 public:
  explicit Graph(std::shared_ptr<Axes> axes = std::make_shared<Axes>()) : axes_(std::move(axes)) {}
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  Value add_input(std::string name, Type type);

  // Applies an op. The result may be an existing or simpler value: equal nodes are shared, small
  // constants and sizes are folded, and the op's own `simplify` rule is tried.
  Values apply(const Op& op, Values inputs, Attrs attrs = {});

  // Appends a node just as given.
  const Node& append(const Op& op, Values inputs, Attrs attrs, Types types);

  const std::deque<Node>& nodes() const { return nodes_; }
  const Values& inputs() const { return inputs_; }
  int value_count() const { return value_count_; }
  const std::shared_ptr<Axes>& axes() const { return axes_; }

  // The outputs, the assumptions, the commit flag and the updates' values.
  Values results() const;

  Values outputs;
  std::vector<Update> updates;
  // A boolean scalar. If it is false the commit phase is skipped and no state changes.
  Value commit_flag;
  // What the trace saw through `peek`, as kAssume nodes that check it again on each run.
  Values assumptions;
  Peek peek;

  // Given to each node as it is added.
  Phase phase = Phase::kForward;
  Origin origin;

 private:
  std::shared_ptr<Axes> axes_;
  std::deque<Node> nodes_;
  Values inputs_;
  int value_count_ = 0;
  std::unordered_multimap<size_t, const Node*> by_content_;
};

// Which nodes `roots` depend on, by node id.
std::vector<bool> live_nodes(const Graph& graph, const Values& roots);

// How often each value is read by a live node or as a result, by value id.
std::vector<int> use_counts(const Graph& graph);

// "float32[batch=8, 10]"
std::string to_string(const Type& type);

// One line for each live node.
std::string to_string(const Graph& graph);

// Throws if the graph breaks a rule of the IR, which is always a bug in a pass.
void verify(const Graph& graph);

}  // namespace onnxtrain
