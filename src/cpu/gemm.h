#pragma once

#include "cpu/simd/simd.h"
#include "cpu/tasks.h"

// The blocked matrix product under matmul and convolution. A block of B is packed to stay in the
// L2 cache, and a few rows of A at a time stay in L1 while they sweep across it.
namespace onnxtrain::cpu {

// A block of A, as the micro-kernel reads it.
struct LeftBlock {
  const float* data;
  int64_t row_stride;
  int64_t depth_stride;
  int64_t tile_stride;  // From one group of kTileRows rows to the next.
};

// Where a batch of products finds its operands. Convolution's A is never whole in memory.
class Operands {
 public:
  // The block in place, or gathered into `scratch`.
  virtual LeftBlock left(int64_t batch, Range rows, Range depth, float* scratch) const = 0;
  // Packs with a panel stride of depth.size() * tile_columns.
  virtual void pack_right(int64_t batch, Range depth, Range columns, float* packed) const = 0;
  // The address of each of these rows of C.
  virtual void locate(int64_t batch, Range rows, float** addresses) const = 0;
  virtual const float* bias(int64_t /*batch*/) const { return nullptr; }

 protected:
  ~Operands() = default;
};

// How `Operands::left` gets a block, which decides how many rows it is asked for at once.
enum class LeftAccess : uint8_t { kInPlace, kGatherRows, kGatherColumns };

// For kGatherColumns: the layout that `set_left_column` fills.
LeftBlock column_block(const float* scratch, int64_t depth);
// Stores `rows` contiguous values as column `k` of the block.
void set_left_column(const LeftBlock& block, int64_t k, const float* values, int64_t rows);
// The most rows that `Operands::left` is asked for.
constexpr int64_t kMostLeftRows = 288;

class Gemm {
 public:
  struct Sizes {
    int64_t batch, rows, columns, depth;
  };

  Gemm(Sizes sizes, LeftAccess access, ThreadPool& pool);

  const MatrixLoops& loops() const { return *loops_; }
  int64_t scratch_bytes() const;
  void run(const Operands& operands, std::byte* scratch) const;

 private:
  struct Split {
    int64_t rows = 1, columns = 1, depth = 1;
  };
  struct Task {
    int64_t batch;
    Range rows, columns, depth;
    float* partial;  // Where a later part of the depth puts its product; null for the first.
  };

  Split choose_split() const;
  double estimated_cycles(Split split) const;
  int64_t tasks(Split split) const {
    return sizes_.batch * split.rows * split.columns * split.depth;
  }
  int64_t right_floats() const;
  int64_t thread_floats() const;
  int64_t partial_floats() const { return sizes_.batch * sizes_.rows * sizes_.columns; }
  void run_task(const Operands& operands, const Task& task, float* scratch) const;
  void multiply_block(const Operands& operands, const Task& task, Range depth,
                      float* scratch) const;
  void add_partials(const Operands& operands, const float* partials) const;

  Sizes sizes_;
  LeftAccess access_;
  ThreadPool* pool_;
  const MatrixLoops* loops_;
  int64_t threads_;
  int64_t block_depth_;
  Split split_;
  int64_t block_columns_;
  int64_t block_rows_;
};

}  // namespace onnxtrain::cpu
