#include "transform/needed_tokens.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "ops/attention.h"
#include "ops/custom.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/random.h"
#include "transform/row_wise.h"

// Going backward, each value learns whether all its readers want only some of its tokens. If its op
// treats tokens one by one, its inputs are asked for the same ones.
namespace onnxtrain {
namespace {

using namespace ops;
using InputAxes = std::vector<std::optional<TokenAxes>>;

constexpr int kNone = TokenAxes::kNone;

// Sizes that differ leave no guard, since less is skipped and that is right for any sizes.
bool same(Dim a, Dim b) { return a.hint() == b.hint() && holds_equal(a, b); }

TokenAxes axes_in(Value value, int batch, int length) {
  return {value.dim(batch).is(1) ? kNone : batch, length};
}

// The axis that a reshape made of two neighbouring ones.
std::optional<int> merged_axis(Value apart, int batch, Value merged) {
  const Dim before = product(std::span(apart.shape()).first(batch));
  for (int axis = 0; axis < merged.rank(); ++axis) {
    if (identical(merged.dim(axis), apart.dim(batch) * apart.dim(batch + 1)) &&
        identical(product(std::span(merged.shape()).first(axis)), before))
      return axis;
  }
  return std::nullopt;
}

std::optional<InputAxes> regrouped_axes(const Node& reshape, TokenAxes axes) {
  const Value input = reshape.inputs[0];
  if (axes.batch != kNone) {
    const std::optional<int> axis = axes.length == axes.batch + 1
                                        ? merged_axis(reshape.output(), axes.batch, input)
                                        : std::nullopt;
    return axis ? std::optional(InputAxes{TokenAxes{kNone, *axis}}) : std::nullopt;
  }
  for (int batch = 0; batch + 1 < input.rank(); ++batch) {
    if (merged_axis(input, batch, reshape.output()) == axes.length)
      return InputAxes{TokenAxes{batch, batch + 1}};
  }
  return std::nullopt;
}

// Whether a dropout can tell what a token draws from its place.
bool draws_by_place(const Node& dropout, TokenAxes axes) {
  const Value output = dropout.output();
  const auto stride = [&](int axis) { return dropout.attrs.dims[output.rank() + axis]; };
  return output.rank() > 1 &&
         (axes.batch == kNone ||
          identical(stride(axes.batch), stride(axes.length) * output.dim(axes.length)));
}

std::optional<InputAxes> token_axes(const Node& node, TokenAxes axes) {
  const auto lengths = input_axes(node, axes.length);
  const auto batches = axes.batch == kNone ? lengths : input_axes(node, axes.batch);
  if (!lengths || !batches) return node.op == &kReshape ? regrouped_axes(node, axes) : std::nullopt;
  if (node.op == &kDropout && !draws_by_place(node, axes)) return std::nullopt;
  InputAxes inputs(node.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int batch = (*batches)[i];
    const int length = (*lengths)[i];
    if (batch != kWhole && length != kWhole) {
      inputs[i] = TokenAxes{axes.batch == kNone ? kNone : batch, length};
    } else if (batch != length && node.op->element_loop == nullptr) {
      return std::nullopt;
    }
  }
  return inputs;
}

// The one or two axes along which a mask varies, if the masked input has them too.
std::optional<TokenAxes> masked_axes(const Node& node, int mask, int masked) {
  std::vector<int> found;
  for (int axis = 0; axis < node.output().rank(); ++axis) {
    const std::vector<int> axes = input_axes(node, axis).value_or(std::vector<int>());
    if (axes[mask] == kWhole) continue;
    if (axes[masked] == kWhole) return std::nullopt;
    found.push_back(axes[masked]);
  }
  if (found.empty() || found.size() > 2) return std::nullopt;
  return TokenAxes{found.size() == 2 ? found[0] : kNone, found.back()};
}

Value unbroadcast(Value x) { return x.is(kBroadcast) ? x.operand(0) : x; }

std::string name_of(const Node& node) {
  return node.origin ? *node.origin : std::string(node.op->name);
}

}  // namespace

bool is_linear_layer(const Node& node) { return node.op == &kMatMul && node.inputs[1].rank() == 2; }

NeededTokens::NeededTokens(const Graph& graph, size_t data_count)
    : facts_(graph.nodes().size()), needs_(graph.value_count()), work_(graph.nodes().size()) {
  for (const Node& node : graph.nodes()) learn_facts(node, data_count);
  for (const Value result : graph.results()) need(result, std::nullopt, nullptr);
  const std::vector<bool> live = live_nodes(graph, graph.results());
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
    if (!live[node->id] || facts_[node->id].source != Source::kState) continue;
    const InputNeeds needs = visit(*node);
    for (size_t i = 0; i < needs.size(); ++i) need(node->inputs[i], needs[i], &*node);
  }
}

void NeededTokens::learn_facts(const Node& node, size_t data_count) {
  Facts& facts = facts_[node.id];
  const Value output = node.output();
  if (node.op == &kInput) {
    facts.source = std::cmp_less(node.attrs.ints[0], data_count) ? Source::kData : Source::kState;
  }
  // A mask may be computed twice, which a call into the user's code must not be.
  if (node.op == &kCustom) facts.source = Source::kState;
  if (is_leaf(node) && is_float(output.dtype()))
    facts.may_hide = std::abs(scalar_value(output).value_or(kLeastHidingBias)) >= kLeastHidingBias;
  for (const Value input : node.inputs) {
    facts.source = std::max(facts.source, source_of(input));
    facts.may_hide |= facts_[input.node().id].may_hide;
    facts.holds_mask |= facts_[input.node().id].holds_mask;
  }
  if (facts.source != Source::kState) facts.holds_mask = facts.may_hide && is_float(output.dtype());
  if (facts.source != Source::kState || output.rank() != 3 || output.dim(1).is(1)) return;
  const Dim count = output.dim(0) * output.dim(1);
  if (std::ranges::none_of(token_counts_, [&](Dim known) { return identical(known, count); }))
    token_counts_.push_back(count);
}

void NeededTokens::need(Value value, const std::optional<Tokens>& tokens, const Node* reader) {
  Need& known = needs_[value.id()];
  if (!std::exchange(known.is_read, true)) {
    known = {true, tokens, reader};
  } else if (known.tokens && tokens && known.tokens->axes == tokens->axes &&
             known.tokens->set.sequence == tokens->set.sequence) {
    known.tokens->set.with_seen |= tokens->set.with_seen;
  } else if (known.tokens) {
    known = {true, std::nullopt, reader};
  }
}

std::optional<Tokens> NeededTokens::needed_output(const Node& node) const {
  for (int index = 1; index < std::ssize(node.types); ++index) {
    if (needs_[node.output(index).id()].is_read) return std::nullopt;
  }
  return of(node.output());
}

NeededTokens::InputNeeds NeededTokens::visit(const Node& node) {
  const std::optional<Tokens> output = needed_output(node);
  if (node.op == &kAttention) return visit_attention(node, output);
  InputNeeds needs(node.inputs.size());
  if (const std::optional<InputAxes> axes = output ? token_axes(node, output->axes) : std::nullopt;
      output && axes) {
    work_[node.id] = {*output, *axes};
    for (size_t i = 0; i < needs.size(); ++i) {
      if (const std::optional<TokenAxes>& own = (*axes)[i]) needs[i] = Tokens{output->set, *own};
    }
  } else if (node.op == &kSlice && node.output().rank() >= 3 && !input_axes(node, 1)) {
    TokenReader reader{&node};
    if (output && output->axes == axes_in(node.output(), 0, 1)) reader.needed = output->set;
    needs[0] = read(node.inputs[0], axes_in(node.inputs[0], 0, 1), reader);
  } else if (node.op == &kGather && node.attrs.ints[0] == 0 && !is_leaf(node.inputs[0].node()) &&
             source_of(node.inputs[1]) == Source::kData) {
    needs[0] = read(node.inputs[0], {}, {&node, node.inputs[1]});
  } else {
    read_under_mask(node, needs);
  }
  return needs;
}

void NeededTokens::read_under_mask(const Node& node, InputNeeds& needs) {
  const bool is_and = node.op == &kMinimum && node.output().dtype() == DType::kBool;
  if (node.op != &kWhere && node.op != &kMul && !is_and) return;
  const auto is_state = [&](Value input) { return source_of(input) == Source::kState; };
  if (std::ranges::count_if(node.inputs, is_state) != 1) return;
  const auto masked =
      static_cast<int>(std::ranges::find_if(node.inputs, is_state) - node.inputs.begin());
  const int mask = node.op == &kWhere ? 0 : 1 - masked;
  if (source_of(node.inputs[mask]) != Source::kData) return;
  if (const std::optional<TokenAxes> axes = masked_axes(node, mask, masked))
    needs[masked] = read(node.inputs[masked], *axes, {&node, node.inputs[mask], masked == 2});
}

NeededTokens::InputNeeds NeededTokens::visit_attention(const Node& node,
                                                       const std::optional<Tokens>& output) {
  InputNeeds needs(node.inputs.size());
  const Value keys = node.inputs[kKeys];
  const TokenAxes of_heads = axes_in(keys, 0, 2);
  TokenReader reader{&node, mask_in(node.inputs[kScoreBias])};
  if (output && output->axes == axes_in(node.output(), 0, 1)) {
    reader.needed = output->set;
    needs[kQueries] = Tokens{output->set, of_heads};
  }
  if (!reader.mask || !facts_[reader.mask.node().id].may_hide) return needs;
  if (!reader.needed || !same(keys.dim(2), node.output().dim(1))) {
    needs[kKeys] = needs[kValues] = read(keys, of_heads, reader);
    return needs;
  }

  const TokenSet seen{reader.needed->sequence, true};
  Sequence& sequence = sequences_[seen.sequence];
  if (sequence.grid.empty()) sequence.grid = {keys.dim(0), keys.dim(2)};
  if (!same(sequence.grid[1], keys.dim(2))) return needs;
  if (std::ranges::count(sequence.biases, reader.mask) == 0) sequence.biases.push_back(reader.mask);
  sequence.depends_on_data |= source_of(reader.mask) == Source::kData;
  needs[kQueries] = needs[kKeys] = needs[kValues] = Tokens{seen, of_heads};
  work_[node.id] = {{seen, axes_in(node.output(), 0, 1)},
                    {of_heads, of_heads, of_heads, std::nullopt, std::nullopt}};
  return needs;
}

std::optional<Tokens> NeededTokens::read(Value value, TokenAxes axes, const TokenReader& reader) {
  const Dim count = axes.count(value.shape());
  // The rows of an ordinary classifier are too few to be worth it.
  if (count.hint() == 0 ||
      std::ranges::none_of(token_counts_, [&](Dim known) { return identical(known, count); }))
    return std::nullopt;
  auto sequence =
      std::ranges::find_if(sequences_, [&](const Sequence& s) { return same(s.count, count); });
  if (sequence == sequences_.end()) sequence = sequences_.insert(sequence, Sequence{count});
  sequence->readers.push_back(reader);
  sequence->depends_on_data |=
      (reader.mask && source_of(reader.mask) == Source::kData) ||
      (reader.needed && sequences_[reader.needed->sequence].depends_on_data);
  return Tokens{{static_cast<int>(sequence - sequences_.begin()), reader.node->op == &kAttention},
                axes};
}

// The part of attention's bias that the data gives, beside any that is learned. A second mask
// within the learned part could hide every other key, and so bring the padding back into view.
Value NeededTokens::mask_in(Value bias) const {
  const auto is_mask = [&](Value x) {
    return source_of(x) != Source::kState && x.rank() > 0 && same(x.dim(-1), bias.dim(3));
  };
  const Value x = unbroadcast(bias);
  if (is_mask(x)) return x;
  for (int side = 0; x.is(kAdd) && side < 2; ++side) {
    if (is_mask(x.operand(side)) && !facts_[x.operand(1 - side).node().id].holds_mask)
      return x.operand(side);
  }
  return {};
}

std::string NeededTokens::why_all_of(Value value) const {
  for (const Node* reader = needs_[value.id()].reader_of_all; reader != nullptr;
       reader = needs_[reader->first_value].reader_of_all) {
    if (reader->op == &kAttention) {
      const Value bias = reader->inputs[kScoreBias];
      const Value mask = mask_in(bias);
      if (!mask && source_of(bias) == Source::kState && facts_[bias.node().id].holds_mask)
        return text("a mask of {} is mixed into its learned bias", name_of(*reader));
      if (!mask) return text("the attention at {} has no mask", name_of(*reader));
      if (facts_[mask.node().id].may_hide) continue;
      return text("the mask of {} is above -1e9, so a large score could outweigh it",
                  name_of(*reader));
    }
    if (reader->op == &kMatMul && !is_linear_layer(*reader))
      return text("{} multiplies tokens together, in no known form of attention", name_of(*reader));
    const int rank = reader->output().rank();
    const bool passes_on = reader->op->view != nullptr || reader->op->element_loop != nullptr ||
                           (rank > 1 && input_axes(*reader, rank - 2));
    if (!passes_on || of(reader->output())) return text("{} reads every token", name_of(*reader));
  }
  return "every token is in an output";
}

}  // namespace onnxtrain
