#include "runtime/pack_blocks.h"

#include <algorithm>
#include <map>

#include "base/memory.h"
#include "base/shape.h"
#include "runtime/arena_layout.h"

namespace onnxtrain {
namespace {

using Blocks = std::vector<ArenaBlock*>;

int64_t end_of(const ArenaBlock& block) { return block.offset + round_up(block.bytes, kAlignment); }

// Small blocks are many and matter little, so they are placed as they come.
int64_t place_in_turn(const Blocks& blocks) {
  ArenaLayout layout;
  std::multimap<int, const ArenaBlock*> held;
  for (ArenaBlock* block : blocks) {
    for (; !held.empty() && held.begin()->first < block->first; held.erase(held.begin()))
      layout.give_back(held.begin()->second->offset, held.begin()->second->bytes);
    block->offset = layout.take(block->bytes);
    held.emplace(block->last, block);
  }
  return layout.peak();
}

// Each goes, in this order, as low as those that it meets allow.
int64_t place_lowest(const Blocks& blocks, int64_t bottom, int duration) {
  constexpr int kPeriod = 64;
  std::vector<Blocks> placed(duration / kPeriod + 1);
  int64_t top = bottom;
  Blocks met;
  for (ArenaBlock* block : blocks) {
    met.clear();
    for (int period = block->first / kPeriod; period <= block->last / kPeriod; ++period) {
      std::ranges::copy_if(placed[period], std::back_inserter(met), [&](const ArenaBlock* other) {
        const int meeting = std::max(block->first, other->first);
        return meeting / kPeriod == period && meeting <= std::min(block->last, other->last);
      });
      placed[period].push_back(block);
    }
    std::ranges::sort(met, {}, &ArenaBlock::offset);
    block->offset = bottom;
    for (const ArenaBlock* other : met) {
      if (end_of(*block) <= other->offset) break;
      block->offset = std::max(block->offset, end_of(*other));
    }
    top = std::max(top, end_of(*block));
  }
  return top;
}

}  // namespace

int64_t pack_blocks(std::vector<ArenaBlock>& blocks) {
  constexpr int64_t kSmallShare = 1024;
  int64_t before = 0;
  int duration = 0;
  for (const ArenaBlock& block : blocks) {
    before = std::max(before, end_of(block));
    duration = std::max(duration, block.last);
  }
  Blocks small;
  Blocks large;
  for (ArenaBlock& block : blocks)
    (block.bytes <= before / kSmallShare ? small : large).push_back(&block);
  std::ranges::stable_sort(large, std::greater(), &ArenaBlock::bytes);
  return place_lowest(large, place_in_turn(small), duration);
}

}  // namespace onnxtrain
