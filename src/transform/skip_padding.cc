#include "transform/skip_padding.h"

#include <algorithm>

#include "base/error.h"
#include "ir/constants.h"
#include "ops/attention.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/random.h"
#include "transform/row_wise.h"
#include "transform/token_masks.h"

// Packing starts at a linear layer, and goes on for as long as the ops treat tokens one by one. So
// the zeros that unpacking leaves only ever reach a reader that ignores them.
namespace onnxtrain {
namespace {

using namespace ops;

// Picking out a token costs about as much as this many columns of a linear layer.
constexpr int64_t kLeastColumns = 32;

// Which nodes to compute packed, by id. It is empty if that would gain nothing.
std::vector<bool> choose_packed(const Graph& graph, const NeededTokens& needed) {
  // A run finds its tokens first, when nothing has checked the assumptions yet.
  if (!graph.assumptions.empty()) return {};
  std::vector<bool> packed(graph.nodes().size());
  std::vector<bool> lacks_tokens(graph.nodes().size());
  int64_t columns = 0;
  for (const Node& node : graph.nodes()) {
    if (!needed.of(node.output())) continue;
    const std::optional<TokenWork>& work = needed.work_of(node);
    const bool starts = work && is_linear_layer(node) && needed.of(node.inputs[0]) &&
                        needed.sequences()[work->output.set.sequence].depends_on_data;
    lacks_tokens[node.id] = starts || std::ranges::any_of(node.inputs, [&](Value input) {
                              return lacks_tokens[input.node().id];
                            });
    packed[node.id] = work && lacks_tokens[node.id];
    if (starts) columns += node.output().dim(-1).hint();
  }
  return columns < kLeastColumns ? std::vector<bool>() : packed;
}

class Packer {
 public:
  Packer(const Graph& graph, const NeededTokens& needed, std::vector<bool> is_packed)
      : graph_(graph),
        needed_(needed),
        copy_(graph),
        is_packed_(std::move(is_packed)),
        packed_(graph.nodes().size()) {
    for (const Node& node : graph.nodes()) {
      if (is_packed_[node.id] && std::ranges::count(sets_, work_of(node).output.set) == 0)
        sets_.push_back(work_of(node).output.set);
    }
  }

  // The tokens are found first, so that a plan for other counts stops before it has done any work.
  std::unique_ptr<Graph> run(const Peek& peek) {
    const std::vector<bool> early = live_nodes(graph_, mask_sources());
    for (const Node& node : graph_.nodes()) {
      if (early[node.id]) keep(node);
    }
    find_places(peek);
    const std::vector<bool> live = live_nodes(graph_, graph_.results());
    for (const Node& node : graph_.nodes()) {
      if (live[node.id] && !early[node.id]) is_packed_[node.id] ? add_packed(node) : keep(node);
    }
    return copy_.finish();
  }

 private:
  const TokenWork& work_of(const Node& node) const {
    return needed_.work_of(node).value();  // NOLINT(*-optional-access): a packed node has one.
  }

  Values mask_sources() const {
    Values sources;
    for (const Sequence& sequence : needed_.sequences()) {
      sources.insert(sources.end(), sequence.biases.begin(), sequence.biases.end());
      for (const TokenReader& reader : sequence.readers) {
        if (reader.mask) sources.push_back(reader.mask);
      }
    }
    return sources;
  }

  void find_places(const Peek& peek) {
    Graph& graph = copy_.graph();
    graph.origin = std::make_shared<std::string>("the search for padding");
    TokenMasks writer(needed_.sequences(), copy_);
    Values masks;
    Shape all;
    for (const TokenSet set : sets_)
      all.push_back(masks.emplace_back(writer.of(set)).size().hint());
    const Tensor found = peek(constant(graph, Tensor({std::ssize(all)}, all)), kRowCounts);
    Dims counts;
    for (const int64_t count : found.values<const int64_t>())
      counts.push_back(graph.axes()->add(text("tokens.{}", counts.size()), count));
    places_ = places_where(masks, counts);
  }

  Value places_of(TokenSet set) const {
    return places_[std::ranges::find(sets_, set) - sets_.begin()];
  }

  Value whole(Value old) const {
    if (!is_packed_[old.node().id]) return copy_[old];
    const Tokens& tokens = work_of(old.node()).output;
    return unpack(packed_[old.node().id], tokens.axes, places_of(tokens.set), old.shape());
  }

  Value part(Value old, const Tokens& tokens) const {
    const Value places = places_of(tokens.set);
    if (!is_packed_[old.node().id]) return pack(copy_[old], tokens.axes, places);
    const Value packed = packed_[old.node().id];
    const TokenSet held = work_of(old.node()).output.set;
    if (held == tokens.set) return packed;
    // These are some of those that it holds.
    const Value ranks = scatter_add(iota(packed.graph(), places_of(held).size()), places_of(held),
                                    0, {tokens.axes.count(old.shape())});
    return pack(packed, tokens.axes, gather(ranks, places, 0));
  }

  // An operand that varies along only one of the axes, such as a table of positions.
  Value broadcast_part(Value old, const Node& reader, const Tokens& tokens) const {
    const Value x = with_rank(whole(old), reader.output().rank());
    Dims shape = x.shape();
    bool varies = false;
    for (const int axis : {tokens.axes.batch, tokens.axes.length}) {
      if (axis == TokenAxes::kNone) continue;
      varies |= !shape[axis].is(1);
      shape[axis] = reader.output().dim(axis);
    }
    return varies ? pack(broadcast(x, shape), tokens.axes, places_of(tokens.set)) : whole(old);
  }

  void keep(const Node& node) {
    if (node.op == &kInput) return;
    copy_.stand_in_for(node);
    Values inputs;
    for (const Value input : node.inputs) inputs.push_back(whole(input));
    copy_.set(node, copy_.graph().apply(*node.op, inputs, node.attrs));
  }

  void add_packed(const Node& node) {
    copy_.stand_in_for(node);
    const auto& [tokens, input_axes] = work_of(node);
    Values inputs;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const std::optional<TokenAxes>& axes = input_axes[i];
      inputs.push_back(axes ? part(node.inputs[i], {tokens.set, *axes})
                       : node.op->element_loop != nullptr
                           ? broadcast_part(node.inputs[i], node, tokens)
                           : whole(node.inputs[i]));
    }
    const Value places = places_of(tokens.set);
    Attrs attrs = with_length(node, node.attrs, tokens.axes.length, places.size());
    if (tokens.axes.batch != TokenAxes::kNone)
      attrs = with_length(node, std::move(attrs), tokens.axes.batch, 1);
    // These two draw for each token what they would in the whole batch.
    if (node.op == &kDropout || node.op == &kAttention) inputs.push_back(places);
    if (node.op == &kDropout) attrs.ints.push_back(tokens.axes.length);
    packed_[node.id] = copy_.graph().apply(*node.op, inputs, attrs)[0];
  }

  const Graph& graph_;
  const NeededTokens& needed_;
  GraphCopy copy_;
  std::vector<bool> is_packed_;
  Values packed_;  // By node id.
  std::vector<TokenSet> sets_;
  Values places_;  // For each of the sets.
};

}  // namespace

std::unique_ptr<Graph> skip_padding(std::unique_ptr<Graph> graph, size_t data_count,
                                    const Peek& peek) {
  const NeededTokens needed(*graph, data_count);
  std::vector<bool> packed = choose_packed(*graph, needed);
  if (packed.empty()) return graph;
  return Packer(*graph, needed, std::move(packed)).run(peek);
}

std::vector<std::string> describe_skipping(const Graph& graph, size_t data_count) {
  const NeededTokens needed(graph, data_count);
  const std::vector<bool> packed = choose_packed(graph, needed);
  const std::vector<bool> live = live_nodes(graph, graph.results());
  int in_head = 0;
  int in_body = 0;
  int whole = 0;
  std::string reason = "too little work would be saved";
  for (const Node& node : graph.nodes()) {
    if (!live[node.id] || !is_linear_layer(node)) continue;
    const std::optional<Tokens>& tokens = needed.of(node.output());
    if (tokens && !packed.empty() && packed[node.id]) {
      ++(tokens->set.with_seen ? in_body : in_head);
    } else if (node.output().rank() == 3 && !node.output().dim(1).is(1)) {
      ++whole;
      if (!tokens) reason = needed.why_all_of(node.output());
    }
  }
  std::vector<std::string> lines;
  if (in_head > 0)
    lines.push_back(text("Tokens that the loss ignores skip the last {} linear layers.", in_head));
  if (in_body > 0)
    lines.push_back(text("Tokens that attention's mask hides skip {} linear layers.", in_body));
  if (whole > 0) lines.push_back(text("{} linear layers take every token: {}.", whole, reason));
  return lines;
}

}  // namespace onnxtrain
