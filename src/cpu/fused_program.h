#pragma once

#include <array>
#include <vector>

#include "cpu/simd/chain.h"
#include "cpu/simd/simd.h"
#include "ops/random.h"

namespace onnxtrain::cpu {

// The body of a fused group as instructions on one block of each of its values. Cheap ops form
// chains, which leave most values in registers. The others run one loop each.
class FusedProgram {
 public:
  // A group's members have at most three inputs each.
  static constexpr int kMostValues = 256;
  // Where the block of each value lies, by id. A sum's block holds running totals.
  using Blocks = std::array<std::byte*, kMostValues>;

  // `is_scalar` tells, by value id, which inputs repeat one number.
  FusedProgram(const Signature& signature, std::vector<bool> is_scalar);

  // For an inner value: which of the `slot_count` temporary blocks it needs, or -1 for none.
  int slot_of(int value) const { return slots_[value]; }
  int slot_count() const { return slot_count_; }
  // Whether a scalar input must fill a block all the same.
  bool needs_block(int value) const { return needs_block_[value]; }
  // Whether an input is a table to look things up in. Its block is then all of it.
  bool is_table(int value) const { return is_table_[value]; }

  // The blocks hold the `count` elements from `position` on.
  void run(const Blocks& blocks, int64_t position, int64_t count, Lookahead* ahead) const;

 private:
  class Compiler;

  struct Draw {
    int64_t stream;
    ops::RandomPositions positions;
  };
  // A loop, a draw or else a chain.
  struct Instruction {
    ElementLoop loop = nullptr;
    int draw = -1;
    size_t first_step = 0, step_count = 0;
    std::array<int, 3> operands{};
    int result = 0;
  };

  void draw(const Instruction& instruction, const Blocks& blocks, int64_t position,
            int64_t count) const;

  std::vector<Instruction> instructions_;
  std::vector<ChainStep> steps_;
  std::vector<Draw> draws_;
  std::vector<int> slots_;
  int slot_count_ = 0;
  std::vector<bool> needs_block_;
  std::vector<bool> is_table_;
  const ElementLoops* loops_ = &element_loops();
  const ChainLoops* chain_ = &chain_loops();
};

// The id of the last node that reads each value, or -1.
std::vector<int> last_readers(const Graph& body);

}  // namespace onnxtrain::cpu
