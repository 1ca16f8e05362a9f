#include "cpu/patches.h"

#include <cstring>

namespace onnxtrain::cpu {

Patches::Reader::Reader(const Patches& patches, const float* images, int64_t first_row,
                        Range columns)
    : patches_(patches),
      images_(images),
      cursor_(patches.grid, first_row),
      count_(columns.size()),
      line_columns_(std::max<int64_t>(patches.taps[2] * patches.channels, 1)),
      first_line_z_(columns.begin / line_columns_ / std::max<int64_t>(patches.taps[1], 1)),
      first_line_y_(columns.begin / line_columns_ - first_line_z_ * patches.taps[1]),
      first_column_(columns.begin % line_columns_) {}

void Patches::Reader::read_next(float* row) {
  const Patches& p = patches_;
  const auto pixel = [&](int axis, int64_t tap) {
    return cursor_.place[axis] * p.strides[axis] + tap * p.dilations[axis] + p.offsets[axis];
  };
  int64_t tap_z = first_line_z_;
  int64_t tap_y = first_line_y_;
  for (int64_t left = count_, first = first_column_; left > 0; first = 0) {
    const int64_t count = std::min(left, line_columns_ - first);
    const int64_t z = pixel(0, tap_z);
    const int64_t y = pixel(1, tap_y);
    if (z < 0 || z >= p.image[0] || y < 0 || y >= p.image[1]) {
      std::fill_n(row, count, 0.0F);
    } else {
      const int64_t line = ((cursor_.image * p.image[0] + z) * p.image[1] + y) * p.image[2];
      read_line(images_ + line * p.pixel_stride, pixel(2, 0), {first, first + count}, row);
    }
    row += count;
    left -= count;
    if (++tap_y == p.taps[1]) {
      tap_y = 0;
      ++tap_z;
    }
  }
  cursor_.advance();
}

void Patches::Reader::read_line(const float* line, int64_t x, Range columns, float* row) const {
  const Patches& p = patches_;
  const bool contiguous = p.dilations[2] == 1 && p.channels == p.pixel_stride;
  if (contiguous && x >= 0 && x + p.taps[2] <= p.image[2]) {
    std::memcpy(row, line + x * p.channels + columns.begin, float_bytes(columns.size()));
    return;
  }
  for (int64_t start = 0; start < columns.end; start += p.channels, x += p.dilations[2]) {
    const int64_t first = std::max(start, columns.begin);
    const int64_t count = std::min(start + p.channels, columns.end) - first;
    if (count <= 0) continue;
    if (x >= 0 && x < p.image[2]) {
      std::copy_n(line + x * p.pixel_stride + first - start, count, row + first - columns.begin);
    } else {
      std::fill_n(row + first - columns.begin, count, 0.0F);
    }
  }
}

}  // namespace onnxtrain::cpu
