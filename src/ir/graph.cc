#include "ir/graph.h"

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "base/random.h"
#include "ir/constants.h"
#include "ir/op.h"

namespace onnxtrain {
namespace {

// Larger constants are told apart by address, which spares reading them.
constexpr size_t kLargestComparedConstant = 256;

std::string_view identity_of(const Tensor& tensor) {
  const auto* bytes = reinterpret_cast<const char*>(tensor.data());
  return {bytes, std::min(tensor.byte_size(), kLargestComparedConstant)};
}

bool same_tensor(const Tensor& a, const Tensor& b) {
  if (a.dtype() != b.dtype() || a.shape() != b.shape()) return false;
  return a.byte_size() > kLargestComparedConstant ? a.data() == b.data()
                                                  : identity_of(a) == identity_of(b);
}

bool same_attrs(const Attrs& a, const Attrs& b) {
  return a.ints == b.ints && identical(a.dims, b.dims) && a.floats == b.floats &&
         a.dtype == b.dtype && a.label == b.label && a.body == b.body &&
         same_tensor(a.tensor, b.tensor);
}

size_t hash_of(const Op& op, const Values& inputs, const Attrs& attrs) {
  uint64_t hash = std::hash<const void*>()(&op);
  for (const Value input : inputs) hash = derive_key(hash, input.id());
  for (const int64_t number : attrs.ints) hash = derive_key(hash, number);
  for (const Dim dim : attrs.dims) hash = derive_key(hash, dim.hint());
  const bool by_address = attrs.tensor.byte_size() > kLargestComparedConstant;
  return derive_key(hash, by_address ? std::hash<const void*>()(attrs.tensor.data())
                                     : std::hash<std::string_view>()(identity_of(attrs.tensor)));
}

}  // namespace

Dim Value::dim(int64_t axis) const {
  if (axis < -rank() || axis >= rank())
    fail("axis {} does not exist in {}", axis, to_string(shape()));
  return shape()[axis < 0 ? axis + rank() : axis];
}

Values Node::outputs() const {
  Values values;
  values.reserve(types.size());
  for (int index = 0; index < std::ssize(types); ++index) values.push_back(output(index));
  return values;
}

Value Graph::add_input(std::string name, Type type) {
  Attrs attrs{.ints = {std::ssize(inputs_)}, .label = std::move(name)};
  return inputs_.emplace_back(append(kInput, {}, std::move(attrs), {std::move(type)}).output());
}

Values Graph::apply(const Op& op, Values inputs, Attrs attrs) {
  const size_t hash = hash_of(op, inputs, attrs);
  for (auto [entry, end] = by_content_.equal_range(hash); entry != end; ++entry) {
    const Node& known = *entry->second;
    if (known.op == &op && known.inputs == inputs && same_attrs(known.attrs, attrs) &&
        (known.phase == phase || is_leaf(known))) {
      return known.outputs();
    }
  }
  Types types = op.infer(inputs, attrs);
  for (const Type& type : types) element_count(hints(type.shape));
  if (op.simplify != nullptr) {
    if (const Value simpler = op.simplify(inputs, attrs, types[0])) return {simpler};
  }
  const Node& node = append(op, std::move(inputs), std::move(attrs), std::move(types));
  if (std::optional<Values> folded = fold(node)) return *std::move(folded);
  by_content_.emplace(hash, &node);
  return node.outputs();
}

const Node& Graph::append(const Op& op, Values inputs, Attrs attrs, Types types) {
  const int id = static_cast<int>(nodes_.size());
  const Node& node =
      nodes_.emplace_back(Node{&op, std::move(inputs), std::move(attrs), std::move(types), phase,
                               origin, this, id, value_count_});
  value_count_ += static_cast<int>(node.types.size());
  return node;
}

Values Graph::results() const {
  Values values = outputs;
  values.insert(values.end(), assumptions.begin(), assumptions.end());
  if (commit_flag) values.push_back(commit_flag);
  for (const Update& update : updates) values.push_back(update.value);
  return values;
}

std::vector<bool> live_nodes(const Graph& graph, const Values& roots) {
  std::vector<bool> live(graph.nodes().size());
  for (const Value root : roots) live[root.node().id] = true;
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
    if (!live[node->id]) continue;
    for (const Value input : node->inputs) live[input.node().id] = true;
  }
  return live;
}

std::vector<int> use_counts(const Graph& graph) {
  const Values results = graph.results();
  const std::vector<bool> live = live_nodes(graph, results);
  std::vector<int> counts(graph.value_count());
  for (const Value result : results) ++counts[result.id()];
  for (const Node& node : graph.nodes()) {
    if (!live[node.id]) continue;
    for (const Value input : node.inputs) ++counts[input.id()];
  }
  return counts;
}

}  // namespace onnxtrain
