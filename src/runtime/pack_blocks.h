#pragma once

#include <cstdint>
#include <vector>

namespace onnxtrain {

// Memory that a run needs from one node to another, both included.
struct ArenaBlock {
  int64_t offset = 0;
  int64_t bytes = 0;
  int first = 0, last = 0;
};

// Gives blocks, listed by `first`, new offsets, and returns the size that they need. Knowing all
// their lives, it leaves fewer gaps than ArenaLayout, and takes longer.
int64_t pack_blocks(std::vector<ArenaBlock>& blocks);

}  // namespace onnxtrain
