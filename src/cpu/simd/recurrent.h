#pragma once

#include <array>
#include <cstdint>

#include "ops/cells.h"

namespace onnxtrain::cpu {

// One row of the batch at one step.
struct CellRow {
  std::array<float*, ops::kCellArrays> arrays;
  int64_t width;
};

struct CellLoops {
  void (*forward)(ops::CellFormula formula, const CellRow& row);
  void (*backward)(ops::CellFormula formula, const CellRow& row);
};

const CellLoops& cell_loops();

}  // namespace onnxtrain::cpu
