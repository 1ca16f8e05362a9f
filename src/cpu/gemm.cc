#include "cpu/gemm.h"

#include <numeric>

#include "cpu/cache.h"
#include "cpu/packed_product.h"

namespace onnxtrain::cpu {
namespace {

// Whole tiles, and whole vectors for an A that is gathered down its columns.
constexpr int64_t kRowsAtOnce = 48;

// Fewer multiply-adds than this are done sooner than another thread could help.
constexpr int64_t kLeastSharedWork = 1 << 18;

// A task this tall hides the packing of B, so taller ones are cut for a better balance.
constexpr int64_t kAmpleRows = 1024;

// Deep enough that loading and storing C costs little.
constexpr int64_t kAmpleDepth = 384;

// In floats. It leaves room for the next block, and for the rows of A and C that stream past.
int64_t right_block_budget() { return cache_bytes() / 10; }

// Whether so many lines, this far apart, would fall in too few cache sets.
bool crowds_cache(int64_t stride, int64_t lines) {
  return std::gcd(float_bytes(stride), int64_t{1} << 16) * lines > cache_bytes();
}

// Equal blocks. A gathered A is gathered again for each block of columns, so it gets wider and
// shallower ones. So does a single tile of rows, which then reads B in the order that it lies in.
int64_t depth_of_blocks(Gemm::Sizes sizes, LeftAccess access, const MatrixLoops& loops) {
  int64_t most = access == LeftAccess::kInPlace ? 2 * kAmpleDepth : kAmpleDepth;
  if (access == LeftAccess::kInPlaceShallow) most = kAmpleDepth / 2;
  if (sizes.rows <= kTileRows && sizes.columns >= 256) most = 32;
  // Loops that round convert A for each block of columns, which costs most where A is transposed.
  if (loops.rounds && access == LeftAccess::kGatherColumns) most = kAmpleDepth / 4;
  most *= loops.depth_per_row;
  if (sizes.depth <= most) return std::max<int64_t>(sizes.depth, 1);
  return padded_floats(ceil_div(sizes.depth, ceil_div(sizes.depth, most)));
}

bool is_gathered(LeftAccess access) { return access >= LeftAccess::kGatherRows; }

// Small operands are in a cache already, where fetching them ahead only gets in the way.
bool is_worth_fetching(Gemm::Sizes sizes) {
  const int64_t floats = sizes.batch * sizes.depth * (sizes.rows + sizes.columns);
  return floats > (sizes.rows > 64 ? right_block_budget() : cache_bytes() / 2);
}

}  // namespace

LeftAccess access_for(Matrix a, int64_t depth, const MatrixLoops& loops) {
  if (loops.rounds && a.row_stride == 1 && a.column_stride != 1) {
    const bool crowds = crowds_cache(a.column_stride / (a.is_half ? 2 : 1), kAmpleDepth);
    return crowds ? LeftAccess::kGatherColumns : LeftAccess::kInPlaceShallow;
  }
  if (a.row_stride != 1 || !crowds_cache(a.column_stride, std::min(depth, kAmpleDepth)))
    return LeftAccess::kInPlace;
  return crowds_cache(a.column_stride, kAmpleDepth / 2) ? LeftAccess::kGatherColumns
                                                        : LeftAccess::kInPlaceShallow;
}

// One thread's work on one task.
class Gemm::Worker {
 public:
  Worker(const Gemm& gemm, const Operands& operands, float* own, float* partials)
      : gemm_(gemm),
        operands_(operands),
        packed_(own),
        gathered_(own + gemm.right_floats()),
        unrounded_(gathered_ + gemm.gathered_floats()),
        partials_(partials) {}

  void run(int64_t index) {
    const Block task = gemm_.task(index);
    Block block = first_block(task, task.depth.begin);
    // A product of depth zero still writes its result.
    for (bool is_last = false; !is_last;) {
      is_last = block.depth.end == task.depth.end;
      std::optional<Block> next;
      if (!is_last) {
        next = first_block(task, block.depth.end);
      } else if (index + 1 < gemm_.tasks(gemm_.split_)) {
        // This thread most likely takes the next task too.
        const Block following = gemm_.task(index + 1);
        next = first_block(following, following.depth.begin);
      }
      multiply(block, next, /*accumulate=*/block.depth.begin != task.depth.begin);
      block = next.value_or(block);
    }
  }

 private:
  Block first_block(Block task, int64_t depth) const {
    task.depth = {depth, std::min(task.depth.end, depth + gemm_.block_depth_)};
    return task;
  }

  Range first_rows(Range rows) const {
    const int64_t most = gemm_.access_ == LeftAccess::kGatherRows ? 2 * kTileRows : kRowsAtOnce;
    return {rows.begin, std::min(rows.end, rows.begin + most)};
  }

  // Packing pays only if B's rows would fall in a few cache sets, and many rows of A use them.
  void set_right(const Block& block, Product& product) const {
    const MatrixLoops& loops = gemm_.loops();
    const std::optional<Matrix> whole = operands_.right(block.batch);
    product.b = packed_;
    if (!whole) return operands_.pack_right(block.batch, block.depth, block.columns, packed_);
    const Matrix b = whole->from(block.depth.begin, block.columns.begin);
    if (!loops.rounds && b.column_stride == 1 && b.row_stride > 0 &&
        product.columns % loops.lanes == 0 &&
        (block.rows.size() <= 2 * kTileRows ||
         !crowds_cache(b.row_stride, std::min(product.depth, kAmpleDepth)))) {
      product.b = b.data;
      product.b_row_stride = b.row_stride;
    } else {
      loops.pack(b, product.depth, product.columns, packed_, loops.panel_floats(product.depth));
    }
  }

  Matrix left_block(const Block& block, Range rows, const std::optional<Matrix>& whole) const {
    // Loops that round gather A as they do so.
    if (whole && (!is_gathered(gemm_.access_) || gemm_.loops().rounds))
      return whole->from(rows.begin, block.depth.begin);
    const bool by_rows = gemm_.access_ == LeftAccess::kGatherRows;
    const int64_t stride = by_rows ? padded_floats(block.depth.size()) : kRowsAtOnce;
    if (whole) {
      gemm_.loops().copy_rows(region_of(*whole, rows, block.depth), gathered_, stride);
    } else {
      operands_.gather_left(block.batch, rows, block.depth, gathered_, stride);
    }
    return by_rows ? Matrix{gathered_, stride, 1} : Matrix{gathered_, 1, stride};
  }

  std::optional<RowSpan> result_of(const Block& block) const {
    const Sizes& sizes = gemm_.sizes_;
    const int64_t index = block.depth_part - gemm_.first_partial();
    if (index < 0) return operands_.result(block.batch);
    const RowSpan partial{partials_ + index * gemm_.partial_floats(), sizes.columns};
    return partial.from(block.batch * sizes.rows);
  }

  // The next rows of A, and late in the block a share of the next B. Any earlier, the rows of A and
  // C would push that out of the cache again.
  void look_ahead(const Block& block, Range rows, const std::optional<Block>& next) {
    ahead_.clear();
    if (gemm_.narrows_rows()) {
      const Matrix c{static_cast<const float*>(operands_.half_result()), gemm_.sizes_.columns, 1,
                     true};
      ahead_.add(region_of(c.from(block.batch * gemm_.sizes_.rows, 0), rows, block.columns));
    }
    const Block& coming = rows.end < block.rows.end || !next ? block : *next;
    if (const std::optional<Matrix> left = operands_.left(coming.batch); left) {
      const int64_t first = &coming == &block ? rows.end : coming.rows.begin;
      ahead_.add(region_of(*left, first_rows({first, coming.rows.end}), coming.depth));
    }
    const int64_t late = std::min(block.rows.size(), 2 * kRowsAtOnce);
    const std::optional<Matrix> right = next ? operands_.right(next->batch) : std::nullopt;
    if (right && rows.end > block.rows.end - late) {
      const Region all = region_of(*right, next->depth, next->columns);
      const auto share = [&](int64_t row) {
        return all.rows * std::max<int64_t>(row - block.rows.end + late, 0) / late;
      };
      ahead_.add({all.data + share(rows.begin) * all.stride, share(rows.end) - share(rows.begin),
                  all.width, all.stride});
    }
    ahead_.spread_over(
        gemm_.loops().time_for(rows.size(), block.columns.size(), block.depth.size()));
  }

  void multiply(const Block& block, const std::optional<Block>& next, bool accumulate) {
    const float* bias = block.depth.begin == 0 ? operands_.bias(block.batch) : nullptr;
    const std::optional<Matrix> left = operands_.left(block.batch);
    const std::optional<RowSpan> result = result_of(block);
    std::array<float*, kRowsAtOnce> c_rows;  // NOLINT(*-member-init): set before each use.
    Product product{.columns = block.columns.size(),
                    .depth = block.depth.size(),
                    .bias = bias == nullptr ? nullptr : bias + block.columns.begin,
                    .accumulate = accumulate,
                    .c_rows = result || gemm_.narrows_rows() ? nullptr : c_rows.data(),
                    .ahead = gemm_.looks_ahead_ ? &ahead_ : nullptr};
    set_right(block, product);
    for (Range rows = first_rows(block.rows); rows.size() > 0;
         rows = first_rows({rows.end, block.rows.end})) {
      product.a = left_block(block, rows, left);
      product.rows = rows.size();
      if (gemm_.narrows_rows()) {
        product.c = {unrounded_, gemm_.block_columns_};
      } else if (result) {
        product.c = result->from(rows.begin, block.columns.begin);
      } else {
        operands_.locate(block.batch, rows, c_rows.data());
        for (float*& row : std::span(c_rows).first(rows.size())) row += block.columns.begin;
      }
      if (gemm_.looks_ahead_) look_ahead(block, rows, next);
      gemm_.loops().multiply(product);
      for (int64_t i = 0; gemm_.narrows_rows() && i < rows.size(); ++i)
        gemm_.narrow_row(operands_, block.batch * gemm_.sizes_.rows + rows.begin + i, block.columns,
                         product.c[i]);
    }
  }

  const Gemm& gemm_;
  const Operands& operands_;
  float* packed_;
  float* gathered_;
  float* unrounded_;  // A few rows of a 16-bit C.
  float* partials_;
  Lookahead ahead_;
};

Gemm::Gemm(Sizes sizes, LeftAccess access, ThreadPool& pool, const MatrixLoops& loops, DType result)
    : sizes_(sizes),
      access_(access),
      pool_(&pool),
      loops_(&loops),
      half_(is_half(result) ? &half_loops(result) : nullptr),
      threads_(std::clamp<int64_t>(partial_floats() * sizes.depth / (kLeastSharedWork / 2), 1,
                                   pool.threads())),
      block_depth_(depth_of_blocks(sizes, access, loops)),
      split_(choose_split()),
      block_columns_(ceil_div(ceil_div(sizes.columns, loops_->tile_columns), split_.columns) *
                     loops_->tile_columns),
      looks_ahead_(is_worth_fetching(sizes)) {}

double Gemm::estimated_cycles(Split split) const {
  const int64_t width = loops_->tile_columns;
  const auto rows = static_cast<double>(ceil_div(sizes_.rows, split.rows));
  const auto columns =
      static_cast<double>(std::min(ceil_div(ceil_div(sizes_.columns, width), split.columns) * width,
                                   round_up(sizes_.columns, loops_->lanes)));
  const auto depth = static_cast<double>(ceil_div(sizes_.depth, split.depth));
  const double left_cost = is_gathered(access_) ? 1 : 0.25;
  const double task = depth * (rows * columns / 16 + columns / 2 + rows * left_cost);
  return task * static_cast<double>(ceil_div(tasks(split), threads_)) +
         static_cast<double>((split.depth - 1) * partial_floats());
}

// Cutting the rows packs B again, cutting the columns reads A again, and cutting the depth adds
// partial results. Each candidate gives every thread the same number of tasks.
Gemm::Split Gemm::choose_split() const {
  const int64_t panels = ceil_div(sizes_.columns, loops_->tile_columns);
  const int64_t panels_in_cache =
      std::max<int64_t>(right_block_budget() / loops_->panel_floats(block_depth_), 1);
  const int64_t fewest = ceil_div(panels, panels_in_cache);
  Split best{.columns = fewest};
  for (int64_t columns = fewest; columns <= std::min(panels, fewest + threads_ - 1); ++columns) {
    const int64_t more = threads_ / std::gcd(threads_, sizes_.batch * columns);
    for (const Split split :
         {Split{std::min(more, ceil_div(sizes_.rows, kTileRows)), columns, 1},
          Split{1, columns, std::min(more, ceil_div(sizes_.depth + 1, kAmpleDepth))}}) {
      if (estimated_cycles(split) < estimated_cycles(best)) best = split;
    }
  }
  if (threads_ > 1) best.rows *= std::clamp<int64_t>(sizes_.rows / best.rows / kAmpleRows, 1, 8);
  return best;
}

int64_t Gemm::right_floats() const {
  return padded_floats(loops_->packed_rows(block_depth_) * block_columns_);
}

int64_t Gemm::gathered_floats() const {
  return is_gathered(access_) ? kRowsAtOnce * padded_floats(block_depth_) : 0;
}

int64_t Gemm::thread_floats() const {
  return right_floats() + gathered_floats() + (narrows_rows() ? kRowsAtOnce * block_columns_ : 0);
}

int64_t Gemm::scratch_bytes() const {
  return float_bytes(pool_->threads() * thread_floats() + partial_count() * partial_floats());
}

Gemm::Block Gemm::task(int64_t index) const {
  const int64_t column_part = index % split_.columns;
  const int64_t row_part = (index /= split_.columns) % split_.rows;
  const int64_t depth_part = (index /= split_.rows) % split_.depth;
  return {index / split_.depth, part_of(sizes_.rows, split_.rows, row_part, kTileRows),
          part_of(sizes_.columns, split_.columns, column_part, loops_->tile_columns),
          part_of(sizes_.depth, split_.depth, depth_part, loops_->depth_per_row), depth_part};
}

void Gemm::run(const Operands& operands, std::byte* scratch) const {
  auto* floats = reinterpret_cast<float*>(scratch);
  float* partials = floats + pool_->threads() * thread_floats();
  const auto run_one = [&](int64_t index, int thread) {
    Worker(*this, operands, floats + thread * thread_floats(), partials).run(index);
  };
  if (threads_ > 1) {
    pool_->run(tasks(split_), run_one);
  } else {
    for (int64_t index = 0; index < tasks(split_); ++index) run_one(index, 0);
  }
  if (partial_count() > 0) add_partials(operands, partials);
}

void Gemm::narrow_row(const Operands& operands, int64_t row, Range columns,
                      const float* from) const {
  half_->narrow(
      from, static_cast<uint16_t*>(operands.half_result()) + row * sizes_.columns + columns.begin,
      columns.size());
}

void Gemm::add_partials(const Operands& operands, float* partials) const {
  const Tasks tasks(*pool_, sizes_.batch * sizes_.rows, split_.depth * partial_floats());
  tasks.run([&](Range rows, int64_t) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t own_row = row % sizes_.rows;
      float* first = partials + row * sizes_.columns;
      const std::optional<RowSpan> result = operands.result(row / sizes_.rows);
      float* c = result ? (*result)[own_row] : first;
      if (!result && half_ == nullptr)
        operands.locate(row / sizes_.rows, {own_row, own_row + 1}, &c);
      for (int64_t part = 1; part < split_.depth; ++part) {
        const float* partial = first + (part - first_partial()) * partial_floats();
        for (int64_t j = 0; j < sizes_.columns; ++j) c[j] += partial[j];
      }
      if (half_ != nullptr) narrow_row(operands, row, {0, sizes_.columns}, c);
    }
  });
}

}  // namespace onnxtrain::cpu
