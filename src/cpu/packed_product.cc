#include "cpu/packed_product.h"

namespace onnxtrain::cpu {

void PackedProduct::pack(Matrix b, float* packed, Range panels) const {
  const int64_t first = panels.begin * loops_->tile_columns;
  const int64_t last = std::min(columns_, panels.end * loops_->tile_columns);
  loops_->pack(b.from(0, first), depth_, last - first, packed + first * depth_, panel_floats());
}

// B may be larger than the L2 cache, so all the rows use a block of it while that is in L1.
void PackedProduct::multiply(Matrix a, int64_t rows, const float* packed, RowSpan c,
                             bool accumulate, const float* bias) const {
  constexpr int64_t kBlockFloats = 4096;
  const int64_t block =
      ceil_div(kBlockFloats, std::max<int64_t>(panel_floats(), 1)) * loops_->tile_columns;
  // Tiles of even height, since a short one cannot hide the latency of its multiply-adds.
  const int64_t tile_count = ceil_div(rows, kTileRows);
  if (tile_count == 0) return;
  const int64_t height = rows / tile_count;
  const int64_t taller = rows % tile_count;
  TileRow tiles{.a_row_stride = a.row_stride,
                .a_depth_stride = a.column_stride,
                .depth = depth_,
                .accumulate = accumulate};
  for (int64_t column = 0; column < columns_; column += block) {
    tiles.b = packed + column * depth_;
    tiles.columns = std::min(block, columns_ - column);
    tiles.bias = bias == nullptr ? nullptr : bias + column;
    for (int64_t tile = 0, row = 0; tile < tile_count; ++tile, row += tiles.rows) {
      tiles.a = a.from(row, 0).data;
      tiles.rows = tile < taller ? height + 1 : height;
      for (int64_t i = 0; i < tiles.rows; ++i) tiles.c[i] = c[row + i] + column;
      loops_->multiply(tiles);
    }
  }
}

}  // namespace onnxtrain::cpu
