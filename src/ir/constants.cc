#include "ir/constants.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "ir/op.h"
#include "ir/reference.h"

namespace onnxtrain {
namespace {

// Shape arithmetic is on short vectors. Anything longer is data.
constexpr int64_t kMostSizes = 64;

// Folding may grow a constant up to this many elements. A larger one is cheaper to recompute.
constexpr int64_t kMostFoldedElements = 1024;

bool all_constant(const Dims& dims) { return std::ranges::all_of(dims, &Dim::is_constant); }

bool is_byte(DType dtype) { return dtype == DType::kInt8 || dtype == DType::kUInt8; }

std::optional<Values> fold_constants(const Node& node) {
  std::vector<Tensor> inputs;
  int64_t allowed = kMostFoldedElements;
  for (const Value input : node.inputs) {
    if (!input.is(kConstant)) return std::nullopt;
    inputs.push_back(input.node().attrs.tensor);
    // Quantized weights stay narrow.
    if (!is_byte(input.dtype()) || is_byte(node.types[0].dtype))
      allowed = std::max(allowed, inputs.back().size());
  }
  for (const Type& type : node.types) {
    if (product(type.shape).hint() > allowed) return std::nullopt;
  }
  if (!all_constant(node.attrs.dims)) return std::nullopt;
  Values results;
  for (Tensor& output : evaluate(node, inputs)) {
    results.push_back(constant(*node.graph, std::move(output)));
  }
  return results;
}

// Runs an op that only moves elements on their positions in a list, and looks those up.
std::optional<Dims> move_sizes(const Node& node, const std::vector<Dims>& operands) {
  Dims pool;
  std::vector<Tensor> inputs;
  for (int i = 0; i < std::ssize(operands); ++i) {
    const Value input = node.inputs[i];
    if (i >= node.op->moved_inputs) {
      if (!input.is(kConstant)) return std::nullopt;
      inputs.push_back(input.node().attrs.tensor);
      continue;
    }
    const Shape positions = axis_range(std::ssize(pool), std::ssize(pool) + input.size().hint());
    inputs.push_back(Tensor(hints(input.shape()), positions).to(input.dtype()));
    pool.insert(pool.end(), operands[i].begin(), operands[i].end());
  }
  const Tensor moved = evaluate(node, inputs)[0].to(DType::kInt64);
  const std::span<const int64_t> positions = moved.values<const int64_t>();
  return permute(pool, Shape(positions.begin(), positions.end()));
}

std::optional<Dims> combine_sizes(const Node& node, const std::vector<Dims>& operands) {
  const Dim count = product(node.types[0].shape);
  Dims result;
  for (int64_t position = 0; position < count.hint(); ++position) {
    Dims elements;
    for (const Dims& operand : operands) {
      if (operand.size() != 1 && !count.is(std::ssize(operand))) return std::nullopt;
      elements.push_back(operand[operand.size() == 1 ? 0 : position]);
    }
    const std::optional<Dim> element = node.op->fold_sizes(elements, node);
    if (!element) return std::nullopt;
    result.push_back(*element);
  }
  return result;
}

std::optional<Values> fold_sizes(const Node& node) {
  const Type& type = node.types[0];
  if (node.op->moved_inputs == 0 && node.op->fold_sizes == nullptr) return std::nullopt;
  if (is_float(type.dtype) || product(type.shape).hint() > kMostSizes) return std::nullopt;
  if (!all_constant(node.attrs.dims)) return std::nullopt;
  std::vector<Dims> operands;
  for (const Value input : node.inputs) {
    std::optional<Dims> operand = known_sizes(input);
    if (!operand) return std::nullopt;
    operands.push_back(*std::move(operand));
  }
  std::optional<Dims> result =
      node.op->moved_inputs > 0 ? move_sizes(node, operands) : combine_sizes(node, operands);
  if (!result) return std::nullopt;
  return Values{sizes(*node.graph, *std::move(result), hints(type.shape), type.dtype)};
}

// The nodes that `value` depends on, in order; nothing if one of them is an input.
std::optional<std::map<int, const Node*>> known_sources(Value value) {
  std::map<int, const Node*> sources;
  for (std::vector<const Node*> pending{&value.node()}; !pending.empty();) {
    const Node* node = pending.back();
    pending.pop_back();
    if (node->op == &kInput) return std::nullopt;
    if (!sources.emplace(node->id, node).second) continue;
    for (const Value input : node->inputs) pending.push_back(&input.node());
  }
  return sources;
}

Tensor assume(Value value) {
  Graph& graph = value.graph();
  if (!graph.peek) fail("needs a value that depends only on shapes, but it depends on the data");
  pin(value.shape());
  const Tensor seen = graph.peek(value, graph.assumptions.size());
  const Attrs attrs{.ints = {std::ssize(graph.assumptions)}, .tensor = seen};
  graph.assumptions.push_back(graph.apply(kAssume, {value}, attrs)[0]);
  return seen;
}

}  // namespace

Value constant(Graph& graph, Tensor tensor) {
  return graph.apply(kConstant, {}, {.tensor = std::move(tensor)})[0];
}

Value scalar(Graph& graph, double value, DType dtype) {
  return constant(graph, Tensor({}, std::vector{value}).to(dtype));
}

Value scalar_like(Value like, double value) { return scalar(like.graph(), value, like.dtype()); }

Value sizes(Graph& graph, Dims elements, Shape shape, DType dtype) {
  if (all_constant(elements)) {
    return constant(graph, Tensor(std::move(shape), hints(elements)).to(dtype));
  }
  return graph.apply(kSizes, {},
                     {.ints = std::move(shape), .dims = std::move(elements), .dtype = dtype})[0];
}

Value size_like(Value like, Dim size) { return sizes(like.graph(), {size}, {}, like.dtype()); }

std::optional<double> scalar_value(Value value) {
  if (!value.is(kConstant) || value.node().attrs.tensor.size() != 1) return std::nullopt;
  return value.node().attrs.tensor.item();
}

std::optional<Dims> known_sizes(Value value) {
  if (is_float(value.dtype())) return std::nullopt;
  const Attrs& attrs = value.node().attrs;
  if (value.is(kSizes)) return attrs.dims;
  if (!value.is(kConstant) || attrs.tensor.size() > kMostSizes) return std::nullopt;
  const Tensor numbers = attrs.tensor.to(DType::kInt64);
  const std::span<const int64_t> elements = numbers.values<const int64_t>();
  return Dims(elements.begin(), elements.end());
}

bool is_known(Value value) { return known_sources(value).has_value(); }

Tensor compute_known(Value value) {
  const auto sources = known_sources(value);
  if (!sources) return assume(value);
  std::unordered_map<int, std::vector<Tensor>> results;
  for (const auto& [id, node] : *sources) {
    pin(node->attrs.dims);
    std::vector<Tensor> inputs;
    for (const Value input : node->inputs)
      inputs.push_back(results[input.node().id][input.index()]);
    results[id] = evaluate(*node, inputs);
  }
  return results[value.node().id][value.index()];
}

std::optional<Values> fold(const Node& node) {
  if (node.inputs.empty() && (is_leaf(node) || !all_constant(node.attrs.dims))) return std::nullopt;
  for (const Value input : node.inputs) {
    if (!input.is(kConstant) && !input.is(kSizes)) return std::nullopt;
  }
  for (const Type& type : node.types) {
    if (!all_constant(type.shape)) return std::nullopt;
  }
  std::optional<Values> folded = fold_constants(node);
  return folded ? folded : fold_sizes(node);
}

}  // namespace onnxtrain
