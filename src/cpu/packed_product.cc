#include "cpu/packed_product.h"

namespace onnxtrain::cpu {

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
  // Tiles of even height, since a short one cannot hide the latency of its multiply-adds.
  const int64_t tile_count = ceil_div(job.rows, kTileRows);
  const int64_t height = job.rows / tile_count;
  const int64_t taller = job.rows % tile_count;
  TileRow tiles{.a_row_stride = job.a.row_stride,
                .a_depth_stride = job.a.column_stride,
                .depth = depth,
                .accumulate = job.accumulate};
  const Range columns = columns_of(panels);
  for (int64_t column = columns.begin; column < columns.end; column += block) {
    tiles.b = job.packed + column * depth_;
    tiles.columns = std::min(block, columns.end - column);
    tiles.bias = job.bias == nullptr ? nullptr : job.bias + column;
    for (int64_t tile = 0, row = 0; tile < tile_count; ++tile, row += tiles.rows) {
      tiles.a = job.a.from(row, 0).data;
      tiles.rows = tile < taller ? height + 1 : height;
      for (int64_t i = 0; i < tiles.rows; ++i) tiles.c[i] = job.c[row + i] + column;
      loops_->multiply(tiles);
    }
  }
}

}  // namespace onnxtrain::cpu
