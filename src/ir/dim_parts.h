#pragma once

#include "ir/dim.h"

// The insides of sizes and guards, for writing them out as a program.
namespace onnxtrain {

// How a size that is not constant is computed.
struct SizeFormula {
  enum class Kind : uint8_t { kAxis, kSum, kFloorDiv, kMin, kMax };
  struct Term {
    int64_t coefficient;
    Dims factors;
  };

  Kind kind;
  std::vector<Term> terms;  // kSum
  Dim left, right;          // The kinds after it
};

SizeFormula formula_of(Dim dim);

// What a comparison of two sizes gave.
struct SizeGuard {
  Dim left, right;
  bool is_less;  // Otherwise the test is equality.
  bool outcome;
};

// Removes and gives the guards of the Axes that `member` is built on. A constant has none.
std::vector<SizeGuard> take_guards(Dim member);

}  // namespace onnxtrain
