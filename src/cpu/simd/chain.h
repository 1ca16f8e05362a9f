#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "cpu/simd/lookahead.h"
#include "ir/op.h"

// Runs cheap element-wise ops at nearly the speed of a compiled loop. A strip of the running value
// stays in registers, and each step of the chain combines it with a strip of an array.
namespace onnxtrain::cpu {

struct ChainStep {
  // The steps that only move data. An op's own action comes from `ChainLoops::action_for`.
  enum Move : uint8_t { kLoad, kLoadScalar, kStore, kAddTo, kMoveCount };
  // Where an op takes the operand that is not the running value, and whether it is one number.
  enum Form : uint8_t { kRight, kRightScalar, kLeft, kLeftScalar, kFormCount };

  uint8_t action;  // A Move, or an op's action plus a Form.
  uint8_t array;
};

struct ChainLoops {
  // Gives nothing for an op whose formula is too long for a chain.
  std::optional<uint8_t> (*action_for)(const Op& op);
  void (*run)(std::span<const ChainStep> steps, std::byte* const* arrays, int64_t count,
              Lookahead* ahead);
};

const ChainLoops& chain_loops();

}  // namespace onnxtrain::cpu
