#pragma once

#include <limits>

#include "cpu/simd/simd.h"
#include "cpu/tasks.h"

namespace onnxtrain::cpu {

// A block of a matrix, if its rows or its columns are contiguous.
Region region_of(Matrix whole, Range rows, Range columns);

// Products with a B that is packed whole, for kernels that use it many times over.
class PackedProduct {
 public:
  PackedProduct(int64_t depth, int64_t columns, const MatrixLoops& loops = matrix_loops())
      : loops_(&loops), depth_(depth), columns_(columns) {}

  PackedProduct resized(int64_t depth, int64_t columns) const { return {depth, columns, *loops_}; }

  int64_t panels() const { return panels_for(columns_).end; }
  Range panels_for(int64_t columns) const { return {0, ceil_div(columns, loops_->tile_columns)}; }
  int64_t packed_floats() const { return padded_floats(panels() * panel_floats()); }

  void pack(Matrix b, float* packed, Range panels) const;
  void pack(Matrix b, float* packed) const { pack(b, packed, {0, panels()}); }
  void scale(float* packed, float factor) const {
    loops_->scale_packed(packed, factor, packed_floats());
  }

  // C = A B + bias, or with `accumulate` C += A B + bias.
  struct Job {
    Matrix a;
    int64_t rows;
    const float* packed;
    RowSpan c;
    bool accumulate = false;
    const float* bias = nullptr;
    // The rest of A is taken to be zero.
    int64_t most_depth = std::numeric_limits<int64_t>::max();
    Lookahead* ahead = nullptr;
    // Starts from the last panel. Where B outgrows the cache, that is what the last job left there.
    bool reversed = false;
  };
  void multiply(const Job& job, Range panels) const;
  void multiply(const Job& job) const { multiply(job, {0, panels()}); }

 private:
  Range columns_of(Range panels) const;
  int64_t panel_floats() const { return loops_->panel_floats(depth_); }

  const MatrixLoops* loops_;
  int64_t depth_;
  int64_t columns_;
};

}  // namespace onnxtrain::cpu
