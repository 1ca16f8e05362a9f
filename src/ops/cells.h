#pragma once

#include <cstdint>
#include <span>

// How each recurrent cell's step is laid out, for its decomposition and its kernels alike. A step
// is one or two stages, each a product with some gates' recurrent weights and then a formula.
namespace onnxtrain::ops {

enum class Cell : uint8_t {
  kTanh,
  kRelu,
  kGru,            // The reset gate scales the product, as in PyTorch.
  kGruResetFirst,  // The reset gate scales the state before the product.
  kLstm,
};

// What a formula reads and writes. A row of each is a few slots, as wide as the hidden state.
enum CellArray : uint8_t {
  kGiven,    // The input's share of each gate.
  kProduct,  // The state's share of each gate.
  kBefore,   // The hidden state, and then an LSTM's memory.
  kAfter,
  kSaved,  // For the backward pass.
  kGivenGrad,
  kProductGrad,
  kBeforeGrad,
  kAfterGrad,
  kSavedGrad,
  kCellArrays,
};

constexpr CellArray gradient_of(CellArray array) {
  return static_cast<CellArray>(array + kGivenGrad);
}

enum class CellFormula : uint8_t { kTanh, kRelu, kGru, kGruGates, kGruCandidate, kLstm };

struct CellStage {
  CellFormula formula;
  int64_t first_gate;
  int64_t gates;
  // What the weights multiply.
  CellArray operand = kBefore;
  int64_t slot = 0;
};

struct CellLayout {
  int64_t gates;
  int64_t states;
  int64_t saved;
  std::span<const CellStage> stages;
  // Otherwise the two shares of a gate are simply added, and kProductGrad is kGivenGrad.
  bool scales_product = false;
};

const CellLayout& layout_of(Cell cell);

}  // namespace onnxtrain::ops
