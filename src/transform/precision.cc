#include "transform/precision.h"

#include <algorithm>
#include <ranges>

#include "ir/arrays.h"
#include "ir/rewrite.h"
#include "ops/fused.h"

namespace onnxtrain {
namespace {

bool has_products(const Node& node) {
  return node.op->rounds_operands || node.op == &ops::kPipeline;
}

// What the kernels that touch an array make of it.
struct Traffic {
  bool all_convert = false;
  bool is_saved = false;
  bool is_streamed = false;
  bool is_only_operand = true;

  bool gains() const { return all_convert && (is_saved || is_streamed || is_only_operand); }
};

// By value id: what the forward pass makes after its last products, which is the loss's part.
std::vector<bool> loss_values(const Graph& graph) {
  std::vector<bool> is_loss(graph.value_count(), true);
  for (const Node& node : graph.nodes() | std::views::reverse) {
    const auto own =
        std::ranges::subrange(is_loss.begin() + node.first_value,
                              is_loss.begin() + node.first_value + std::ssize(node.types));
    if (node.phase != Phase::kForward) {
      std::fill(own.begin(), own.end(), false);
    } else if (has_products(node) || std::ranges::count(own, false) > 0) {
      for (const Value input : node.inputs) is_loss[input.id()] = false;
    }
  }
  return is_loss;
}

// Not statistics, and not masks or other data, whose range may not fit.
std::vector<bool> activations(const Graph& graph) {
  const std::vector<bool> is_loss = loss_values(graph);
  std::vector<bool> follows_product(graph.nodes().size());
  std::vector<bool> found(graph.value_count());
  for (const Node& node : graph.nodes()) {
    follows_product[node.id] =
        has_products(node) || std::ranges::any_of(node.inputs, [&](Value input) {
          return follows_product[input.node().id];
        });
    for (const Value output : node.outputs()) {
      found[output.id()] = follows_product[node.id] && !is_loss[output.id()] &&
                           output.dtype() == DType::kFloat32 && output.rank() > 1 &&
                           !output.dim(-1).is(1) && is_large(output);
    }
  }
  return found;
}

std::vector<Traffic> survey(const Graph& graph, const Target& target,
                            const MixedPrecision& precision) {
  const std::vector<bool> is_activation = activations(graph);
  std::vector<Traffic> arrays(graph.value_count());
  for (const Node& node : graph.nodes()) {
    if (node.op->view != nullptr || is_leaf(node)) continue;
    const bool may_convert = node.phase != Phase::kCommit && !precision.keeps(node);
    const bool streams = node.op == &ops::kPipeline;
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      const Value base = base_of(node.inputs[i]);
      Traffic& array = arrays[base.id()];
      array.all_convert &= may_convert && target.reads_16_bits(node, i);
      array.is_saved |= base.node().phase != node.phase;
      array.is_streamed |= streams;
      array.is_only_operand &= node.op->rounds_operands;
    }
    for (const Value output : node.outputs()) {
      arrays[output.id()] = {.all_convert = may_convert && is_activation[output.id()] &&
                                            target.writes_16_bits(node, output.index()),
                             .is_streamed = streams};
    }
  }
  for (const Value result : graph.results()) arrays[base_of(result).id()].all_convert = false;
  return arrays;
}

// Copies the graph, after change(old node, its attrs, its types).
template <class Change>
std::unique_ptr<Graph> with_changes(const Graph& graph, const Change& change) {
  GraphCopy copy(graph);
  for (const Node& node : graph.nodes()) {
    if (node.op == &kInput) continue;
    const Values inputs = copy[node.inputs];
    Attrs attrs = node.attrs;
    Types types = node.types;
    if (node.op->view != nullptr) types[0].dtype = inputs[0].dtype();
    change(node, attrs, types);
    copy.stand_in_for(node);
    copy.set(node,
             copy.graph().append(*node.op, inputs, std::move(attrs), std::move(types)).outputs());
  }
  return copy.finish();
}

}  // namespace

bool MixedPrecision::keeps(const Node& node) const {
  if (node.op == &ops::kFused || node.op == &ops::kPipeline)
    return std::ranges::any_of(node.attrs.body->nodes(),
                               [&](const Node& inner) { return !is_leaf(inner) && keeps(inner); });
  return node.origin && kept.contains(*node.origin);
}

std::unique_ptr<Graph> round_operands(const Graph& graph, const MixedPrecision& precision) {
  return with_changes(graph, [&](const Node& node, Attrs& attrs, Types& types) {
    if (node.op->rounds_operands && types[0].dtype == DType::kFloat32 &&
        node.phase != Phase::kCommit && !precision.keeps(node))
      attrs.dtype = precision.half;
  });
}

std::unique_ptr<Graph> store_in_16_bits(const Graph& graph, const Target& target,
                                        const MixedPrecision& precision) {
  const std::vector<Traffic> arrays = survey(graph, target, precision);
  return with_changes(graph, [&](const Node& node, Attrs&, Types& types) {
    for (const Value output : node.outputs()) {
      if (arrays[output.id()].gains()) types[output.index()].dtype = precision.half;
    }
  });
}

}  // namespace onnxtrain
