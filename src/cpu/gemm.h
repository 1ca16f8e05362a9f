#pragma once

#include <optional>

#include "cpu/simd/simd.h"
#include "cpu/tasks.h"

// The blocked matrix product under matmul and convolution. A block of B stays in the L2 cache, and
// a few rows of A at a time sweep across it. Meanwhile the next blocks are fetched from memory.
namespace onnxtrain::cpu {

// Where a batch of products finds its operands. Convolution's A is never whole in memory.
class Operands {
 public:
  // The whole of A or B, if it lies in memory as a matrix.
  virtual std::optional<Matrix> left(int64_t /*batch*/) const { return std::nullopt; }
  virtual std::optional<Matrix> right(int64_t /*batch*/) const { return std::nullopt; }

  // Otherwise: copies a block of A into rows, or for kGatherColumns columns, `stride` apart.
  virtual void gather_left(int64_t /*batch*/, Range /*rows*/, Range /*depth*/, float* /*block*/,
                           int64_t /*stride*/) const {}
  // Likewise: packs a block of B, with a panel stride of loops().panel_floats(depth.size()).
  virtual void pack_right(int64_t /*batch*/, Range /*depth*/, Range /*columns*/,
                          float* /*packed*/) const {}

  // The whole of C, if its rows are evenly spaced. Otherwise: the address of each of some rows.
  virtual std::optional<RowSpan> result(int64_t /*batch*/) const { return std::nullopt; }
  virtual void locate(int64_t /*batch*/, Range /*rows*/, float** /*addresses*/) const {}
  // Or, for a C that is held in 16 bits: its first element. It is dense.
  virtual void* half_result() const { return nullptr; }

  virtual const float* bias(int64_t /*batch*/) const { return nullptr; }

 protected:
  ~Operands() = default;
};

enum class LeftAccess : uint8_t { kInPlace, kInPlaceShallow, kGatherRows, kGatherColumns };

// The columns of a transposed A may crowd each other out of the cache. Then fewer are taken at
// once, or they are gathered.
LeftAccess access_for(Matrix a, int64_t depth, const MatrixLoops& loops);

class Gemm {
 public:
  struct Sizes {
    int64_t batch, rows, columns, depth;
  };

  // `loops` decide the precision of the operands.
  Gemm(Sizes sizes, LeftAccess access, ThreadPool& pool, const MatrixLoops& loops = matrix_loops(),
       DType result = DType::kFloat32);

  const MatrixLoops& loops() const { return *loops_; }
  int64_t scratch_bytes() const;
  void run(const Operands& operands, std::byte* scratch) const;

 private:
  struct Split {
    int64_t rows = 1, columns = 1, depth = 1;
  };
  struct Block {
    int64_t batch;
    Range rows, columns, depth;
    int64_t depth_part;  // Those from `first_partial` on put their products aside, to be added at
                         // the end.
  };
  class Worker;

  Split choose_split() const;
  double estimated_cycles(Split split) const;
  int64_t tasks(Split split) const {
    return sizes_.batch * split.rows * split.columns * split.depth;
  }
  Block task(int64_t index) const;
  int64_t right_floats() const;
  int64_t gathered_floats() const;
  int64_t thread_floats() const;
  // Whether each few rows of a 16-bit C are finished at once.
  bool narrows_rows() const {
    return half_ != nullptr && split_.depth == 1 && sizes_.depth <= block_depth_;
  }
  int64_t first_partial() const { return half_ != nullptr && !narrows_rows() ? 0 : 1; }
  int64_t partial_count() const { return split_.depth - first_partial(); }
  void narrow_row(const Operands& operands, int64_t row, Range columns, const float* from) const;
  int64_t partial_floats() const { return sizes_.batch * sizes_.rows * sizes_.columns; }
  void add_partials(const Operands& operands, float* partials) const;

  Sizes sizes_;
  LeftAccess access_;
  ThreadPool* pool_;
  const MatrixLoops* loops_;
  const HalfLoops* half_;  // Null for a C of floats.
  int64_t threads_;
  int64_t block_depth_;
  Split split_;
  int64_t block_columns_;
  bool looks_ahead_;
};

}  // namespace onnxtrain::cpu
