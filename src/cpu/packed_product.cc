#include "cpu/packed_product.h"

namespace onnxtrain::cpu {

Region region_of(Matrix whole, Range rows, Range columns) {
  if (whole.column_stride != 1 && whole.row_stride == 1)
    return region_of(whole.transposed(), columns, rows);
  if (whole.column_stride != 1) return {};
  const int shift = whole.is_half ? 1 : 0;
  return {whole.from(rows.begin, columns.begin).data, rows.size(),
          (columns.size() + shift) >> shift, whole.row_stride >> shift};
}

Range PackedProduct::columns_of(Range panels) const {
  return {std::min(columns_, panels.begin * loops_->tile_columns),
          std::min(columns_, panels.end * loops_->tile_columns)};
}

void PackedProduct::pack(Matrix b, float* packed, Range panels) const {
  const Range columns = columns_of(panels);
  loops_->pack(b.from(0, columns.begin), depth_, columns.size(),
               packed + columns.begin * loops_->packed_rows(depth_), panel_floats());
}

// B may be larger than the L2 cache, so all the rows use a block of it while that is in L1.
void PackedProduct::multiply(const Job& job, Range panels) const {
  if (job.rows == 0) return;
  // Loops that round convert A again for each block, so theirs are larger.
  const int64_t block_floats = loops_->rounds ? 32768 : 4096;
  const int64_t depth = std::min(depth_, job.most_depth);
  const int64_t block_panels = ceil_div(block_floats, std::max<int64_t>(panel_floats(), 1));
  const int64_t block = block_panels * loops_->tile_columns;
  Product product{.a = job.a,
                  .rows = job.rows,
                  .depth = depth,
                  .accumulate = job.accumulate,
                  .ahead = job.ahead,
                  .packed_depth = depth_};
  const Range columns = columns_of(panels);
  for (int64_t i = 0, blocks = ceil_div(columns.size(), block); i < blocks; ++i) {
    const int64_t column = columns.begin + (job.reversed ? blocks - 1 - i : i) * block;
    product.b = job.packed + column * loops_->packed_rows(depth_);
    product.c = job.c.from(0, column);
    product.columns = std::min(block, columns.end - column);
    product.bias = job.bias == nullptr ? nullptr : job.bias + column;
    loops_->multiply(product);
  }
}

}  // namespace onnxtrain::cpu
