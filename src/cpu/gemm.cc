#include "cpu/gemm.h"

#include <unistd.h>

#include <cstring>
#include <numeric>

namespace onnxtrain::cpu {
namespace {

// Deep enough that loading and storing C costs little, and the rows of A still fit in L1.
constexpr int64_t kMostDepth = 256;

// Fewer multiply-adds than this are done sooner than another thread could help.
constexpr int64_t kLeastSharedWork = 1 << 18;

// A task this tall hides the packing of B, so taller ones are cut for a better balance.
constexpr int64_t kAmpleRows = 1024;

// Half of the L2 cache, in floats.
int64_t right_block_budget() {
  static const int64_t budget = [] {
    int64_t bytes = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
    bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return std::clamp<int64_t>(bytes, 512 << 10, 2 << 20) / 8;
  }();
  return budget;
}

// Padded, or the tiles of a block would all fall in the same cache sets.
int64_t column_tile_stride(int64_t depth) { return depth * kTileRows + 16; }

}  // namespace

LeftBlock column_block(const float* scratch, int64_t depth) {
  return {scratch, 1, kTileRows, column_tile_stride(depth)};
}

void set_left_column(const LeftBlock& block, int64_t k, const float* values, int64_t rows) {
  float* tile = const_cast<float*>(block.data) + k * kTileRows;
  const int64_t tile_stride = block.tile_stride;
  for (; rows >= kTileRows; rows -= kTileRows, values += kTileRows, tile += tile_stride) {
    std::memcpy(tile, values, kTileRows * sizeof(float));
  }
  for (int64_t row = 0; row < kTileRows - 1; ++row) {
    if (row < rows) tile[row] = values[row];
  }
}

Gemm::Gemm(Sizes sizes, LeftAccess access, ThreadPool& pool)
    : sizes_(sizes),
      access_(access),
      pool_(&pool),
      loops_(&matrix_loops()),
      threads_(std::clamp<int64_t>(partial_floats() * sizes.depth / (kLeastSharedWork / 2), 1,
                                   pool.threads())),
      block_depth_(std::clamp<int64_t>(sizes.depth, 1, kMostDepth)),
      split_(choose_split()),
      block_columns_(ceil_div(ceil_div(sizes.columns, loops_->tile_columns), split_.columns) *
                     loops_->tile_columns) {
  // Gathering a column has a fixed cost, so a narrow B gives its room in the cache to a taller A.
  const bool narrow = right_floats() <= right_block_budget() / 2;
  block_rows_ = access == LeftAccess::kGatherRows ? kTileRows
                : narrow                          ? kMostLeftRows
                                                  : kMostLeftRows / 3;
}

double Gemm::estimated_cycles(Split split) const {
  const int64_t width = loops_->tile_columns;
  const auto rows = static_cast<double>(ceil_div(sizes_.rows, split.rows));
  const auto columns =
      static_cast<double>(ceil_div(ceil_div(sizes_.columns, width), split.columns) * width);
  const auto depth = static_cast<double>(ceil_div(sizes_.depth, split.depth));
  const double left_cost = access_ == LeftAccess::kInPlace ? 0.25 : 1;
  const double task = depth * (rows * columns / 16 + columns / 2 + rows * left_cost);
  return task * static_cast<double>(ceil_div(tasks(split), threads_)) +
         static_cast<double>((split.depth - 1) * partial_floats());
}

// Cutting the rows packs B again, cutting the columns reads A again, and cutting the depth adds
// partial results. Each candidate gives every thread the same number of tasks.
Gemm::Split Gemm::choose_split() const {
  const int64_t panels = ceil_div(sizes_.columns, loops_->tile_columns);
  const int64_t panels_in_cache =
      std::max<int64_t>(right_block_budget() / block_depth_ / loops_->tile_columns, 1);
  const int64_t fewest = ceil_div(panels, panels_in_cache);
  Split best{.columns = fewest};
  for (int64_t columns = fewest; columns <= std::min(panels, fewest + threads_ - 1); ++columns) {
    const int64_t more = threads_ / std::gcd(threads_, sizes_.batch * columns);
    for (const Split split :
         {Split{std::min(more, ceil_div(sizes_.rows, kTileRows)), columns, 1},
          Split{1, columns, std::min(more, ceil_div(sizes_.depth + 1, kMostDepth))}}) {
      if (estimated_cycles(split) < estimated_cycles(best)) best = split;
    }
  }
  if (threads_ > 1) best.rows *= std::clamp<int64_t>(sizes_.rows / best.rows / kAmpleRows, 1, 8);
  return best;
}

int64_t Gemm::right_floats() const { return padded_floats(block_depth_ * block_columns_); }

int64_t Gemm::thread_floats() const {
  const int64_t tiles = access_ == LeftAccess::kInPlace ? 0 : block_rows_ / kTileRows;
  return right_floats() + padded_floats(tiles * column_tile_stride(padded_floats(block_depth_)));
}

int64_t Gemm::scratch_bytes() const {
  return float_bytes(pool_->threads() * thread_floats() + (split_.depth - 1) * partial_floats());
}

void Gemm::run(const Operands& operands, std::byte* scratch) const {
  auto* floats = reinterpret_cast<float*>(scratch);
  float* partials = floats + pool_->threads() * thread_floats();
  const auto run_one = [&](int64_t index, int thread) {
    const int64_t column_part = index % split_.columns;
    const int64_t row_part = (index /= split_.columns) % split_.rows;
    const int64_t depth_part = (index /= split_.rows) % split_.depth;
    const Task task{index / split_.depth, part_of(sizes_.rows, split_.rows, row_part, kTileRows),
                    part_of(sizes_.columns, split_.columns, column_part, loops_->tile_columns),
                    part_of(sizes_.depth, split_.depth, depth_part),
                    depth_part == 0 ? nullptr : partials + (depth_part - 1) * partial_floats()};
    run_task(operands, task, floats + thread * thread_floats());
  };
  if (threads_ > 1) {
    pool_->run(tasks(split_), run_one);
  } else {
    for (int64_t index = 0; index < tasks(split_); ++index) run_one(index, 0);
  }
  if (split_.depth > 1) add_partials(operands, partials);
}

void Gemm::run_task(const Operands& operands, const Task& task, float* scratch) const {
  // A product of depth zero still writes its result.
  const int64_t blocks = std::max<int64_t>(ceil_div(task.depth.size(), kMostDepth), 1);
  for (int64_t block = 0; block < blocks; ++block) {
    const Range part = part_of(task.depth.size(), blocks, block, /*unit=*/16);
    multiply_block(operands, task, {task.depth.begin + part.begin, task.depth.begin + part.end},
                   scratch);
  }
}

void Gemm::multiply_block(const Operands& operands, const Task& task, Range depth,
                          float* scratch) const {
  operands.pack_right(task.batch, depth, task.columns, scratch);
  const float* bias = depth.begin == 0 ? operands.bias(task.batch) : nullptr;
  TileRow tiles{.b = scratch,
                .columns = task.columns.size(),
                .depth = depth.size(),
                .bias = bias == nullptr ? nullptr : bias + task.columns.begin,
                .accumulate = depth.begin != task.depth.begin};
  std::array<float*, kMostLeftRows> c;  // NOLINT(*-member-init): filled for each block of rows.
  for (int64_t first = task.rows.begin; first < task.rows.end; first += block_rows_) {
    const Range rows{first, std::min(task.rows.end, first + block_rows_)};
    const LeftBlock left = operands.left(task.batch, rows, depth, scratch + right_floats());
    if (task.partial == nullptr) operands.locate(task.batch, rows, c.data());
    for (int64_t i = 0; task.partial != nullptr && i < rows.size(); ++i) {
      c[i] = task.partial + (task.batch * sizes_.rows + first + i) * sizes_.columns;
    }
    tiles.a = left.data;
    tiles.a_row_stride = left.row_stride;
    tiles.a_depth_stride = left.depth_stride;
    for (int64_t row = 0; row < rows.size(); row += kTileRows, tiles.a += left.tile_stride) {
      tiles.rows = std::min<int64_t>(kTileRows, rows.size() - row);
      for (int64_t i = 0; i < tiles.rows; ++i) tiles.c[i] = c[row + i] + task.columns.begin;
      loops_->multiply(tiles);
    }
  }
}

void Gemm::add_partials(const Operands& operands, const float* partials) const {
  const Tasks tasks(*pool_, sizes_.batch * sizes_.rows, split_.depth * partial_floats());
  tasks.run([&](Range rows, int64_t) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      float* c = nullptr;
      operands.locate(row / sizes_.rows, {row % sizes_.rows, row % sizes_.rows + 1}, &c);
      for (int64_t part = 0; part + 1 < split_.depth; ++part) {
        const float* partial = partials + part * partial_floats() + row * sizes_.columns;
        for (int64_t j = 0; j < sizes_.columns; ++j) c[j] += partial[j];
      }
    }
  });
}

}  // namespace onnxtrain::cpu
