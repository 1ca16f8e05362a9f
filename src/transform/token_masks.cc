#include "transform/token_masks.h"

#include "ops/attention.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduce.h"

namespace onnxtrain {
namespace {

using namespace ops;

Value filled(Graph& graph, bool truth, const Dims& shape) {
  return broadcast(scalar(graph, truth ? 1 : 0, DType::kBool), shape);
}

Value with_at_least_one(Value mask) {
  const Value is_empty = equal(reduce_max(cast(mask, DType::kFloat32), {0}), 0);
  return logical_or(mask, logical_and(is_empty, equal(iota(mask.graph(), mask.size()), 0)));
}

}  // namespace

// It recurses only from one sequence to another.
Value TokenMasks::of(TokenSet set) {
  const Sequence& sequence = sequences_[set.sequence];
  // Until a set is done it stands for all tokens, in case it depends on itself.
  const auto [known, is_new] = known_.try_emplace({set.sequence, set.with_seen},
                                                  filled(copy_.graph(), true, {sequence.count}));
  if (!is_new) return known->second;

  Value mask;
  const auto include = [&](Value more) {
    more = reshape(more, {sequence.count});
    mask = mask ? logical_or(mask, more) : more;
  };
  for (const TokenReader& reader : sequence.readers) {
    const bool is_attention = reader.node->op == &kAttention;
    if (is_attention && set.with_seen) include(read_by(reader, sequence.count));
    if (!is_attention)
      include(set.with_seen ? of({set.sequence, false}) : read_by(reader, sequence.count));
  }
  mask = with_at_least_one(mask);
  if (set.with_seen && !sequence.biases.empty())
    mask = with_seen_tokens(reshape(mask, sequence.grid), copy_[sequence.biases]);
  return known->second = reshape(mask, {sequence.count});
}

Value TokenMasks::read_by(const TokenReader& reader, Dim count) {
  const Node& node = *reader.node;
  if (node.op == &kSlice) {
    const Value whole = node.inputs[0];
    return pad(needed_output(reader), {node.attrs.dims[0], node.attrs.dims[1]},
               {whole.dim(0), whole.dim(1)}, {node.attrs.ints[0], node.attrs.ints[1]});
  }
  const Value mask = copy_[reader.mask];
  if (node.op == &kAttention) return seen_keys(needed_output(reader), mask);
  if (node.op == &kGather)
    return less(0, scatter_add(cast(full_like(mask, 1), DType::kFloat32), mask, 0, {count}));
  return reader.where_false ? equal(mask, 0) : logical_not(equal(mask, 0));
}

// As [batch, length].
Value TokenMasks::needed_output(const TokenReader& reader) {
  const Value output = reader.node->output();
  const Dims shape{output.dim(0), output.dim(1)};
  return reader.needed ? reshape(of(*reader.needed), shape) : filled(copy_.graph(), true, shape);
}

}  // namespace onnxtrain
