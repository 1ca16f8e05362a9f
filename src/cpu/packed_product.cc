#include "cpu/packed_product.h"

namespace onnxtrain::cpu {

Region region_of(Matrix whole, Range rows, Range columns) {
  const float* first = whole.from(rows.begin, columns.begin).data;
  if (whole.column_stride == 1) return {first, rows.size(), columns.size(), whole.row_stride};
  if (whole.row_stride == 1) return {first, columns.size(), rows.size(), whole.column_stride};
  return {};
}

Range PackedProduct::columns_of(Range panels) const {
  return {std::min(columns_, panels.begin * loops_->tile_columns),
          std::min(columns_, panels.end * loops_->tile_columns)};
}

void PackedProduct::pack(Matrix b, float* packed, Range panels) const {
  const Range columns = columns_of(panels);
  loops_->pack(b.from(0, columns.begin), depth_, columns.size(), packed + columns.begin * depth_,
               panel_floats());
}

// B may be larger than the L2 cache, so all the rows use a block of it while that is in L1.
void PackedProduct::multiply(const Job& job, Range panels) const {
  if (job.rows == 0) return;
  constexpr int64_t kBlockFloats = 4096;
  const int64_t depth = std::min(depth_, job.most_depth);
  // The micro-kernel can go from one panel to the next only if it uses their whole depth.
  const int64_t block_panels =
      depth < depth_ || depth == 0 ? 1 : ceil_div(kBlockFloats, panel_floats());
  const int64_t block = block_panels * loops_->tile_columns;
  Product product{.a = job.a,
                  .rows = job.rows,
                  .depth = depth,
                  .accumulate = job.accumulate,
                  .ahead = job.ahead};
  const Range columns = columns_of(panels);
  for (int64_t i = 0, blocks = ceil_div(columns.size(), block); i < blocks; ++i) {
    const int64_t column = columns.begin + (job.reversed ? blocks - 1 - i : i) * block;
    product.b = job.packed + column * depth_;
    product.c = job.c.from(0, column);
    product.columns = std::min(block, columns.end - column);
    product.bias = job.bias == nullptr ? nullptr : job.bias + column;
    loops_->multiply(product);
  }
}

}  // namespace onnxtrain::cpu
