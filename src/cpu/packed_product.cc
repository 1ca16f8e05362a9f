#include "cpu/packed_product.h"

namespace onnxtrain::cpu {

Region region_of(Matrix whole, Range rows, Range columns) {
  const float* first = whole.from(rows.begin, columns.begin).data;
  if (whole.column_stride == 1) return {first, rows.size(), columns.size(), whole.row_stride};
  if (whole.row_stride == 1) return {first, columns.size(), rows.size(), whole.column_stride};
  return {};
}

// Tiles of even height, since a short one cannot hide the latency of its multiply-adds.
void multiply_rows(void (*multiply)(const TileRow&), TileRow tiles, int64_t rows, RowSpan c) {
  int64_t shorter = round_up(rows, kTileRows) - rows;
  for (int64_t left = ceil_div(rows, kTileRows); left > 0; --left) {
    const int64_t saved = shorter < left ? 0 : left == 1 ? shorter : shorter / left;
    shorter -= saved;
    tiles.rows = kTileRows - saved;
    for (int64_t i = 0; i < kTileRows; ++i) tiles.c[i] = c[i];
    multiply(tiles);
    tiles.a += tiles.rows * tiles.a_row_stride;
    c = c.from(tiles.rows);
  }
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
  TileRow tiles{.a = job.a.data,
.a_row_stride = job.a.row_stride,
                .a_depth_stride = job.a.column_stride,
                .depth = depth,
                .accumulate = job.accumulate, .ahead = job.ahead};
  const Range columns = columns_of(panels);
  for (int64_t column = columns.begin; column < columns.end; column += block) {
    tiles.b = job.packed + column * depth_;
    tiles.columns = std::min(block, columns.end - column);
    tiles.bias = job.bias == nullptr ? nullptr : job.bias + column;
    multiply_rows(loops_->multiply, tiles, job.rows, job.c.from(0, column));
  }
}

}  // namespace onnxtrain::cpu
