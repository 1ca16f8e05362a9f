#pragma once

#include "cpu/simd/simd.h"
#include "cpu/simd/winograd.h"
#include "cpu/tasks.h"

namespace onnxtrain::cpu {

// Images of [count, height, width, channels].
struct Images {
  int64_t count, height, width, channels;

  explicit Images(const Layout& layout)
      : count(layout.shape[0]),
        height(layout.shape[1]),
        width(layout.shape[2]),
        channels(layout.shape[3]) {}
};

// A convolution's result in tiles, and the patch of its source that each tile reads.
class Tiling {
 public:
  // The first patch starts `top` and `left` pixels outside the source.
  Tiling(Images source, Images result, int64_t kernel_side, int64_t top, int64_t left)
      : source(source),
        result(result),
        taps(kernel_side * kernel_side),
        loops(&winograd_loops(kernel_side)),
        side_(kWinogradPatch + 1 - kernel_side),
        top_(top),
        left_(left),
        down_(ceil_div(result.height, side_)),
        across_(ceil_div(result.width, side_)) {}

  int64_t count() const { return result.count * down_ * across_; }

  // Each pixel beyond the image is given as `outside`.
  Square patch(int64_t tile, const float* data, float* outside) const {
    return square(kWinogradPatch, source, data, tile, top_, left_, outside);
  }
  Square tile(int64_t tile, const float* data, float* outside) const {
    return square(side_, result, data, tile, 0, 0, outside);
  }

  // The lines that hold these tiles' patches, or the tiles themselves.
  Region patch_lines(Range tiles, const float* data) const {
    return lines(source, data, tiles, top_, kWinogradPatch);
  }
  Region tile_lines(Range tiles, const float* data) const {
    return lines(result, data, tiles, 0, side_);
  }

  Images source, result;
  int64_t taps;
  const WinogradLoops* loops;

 private:
  Square square(int64_t side, const Images& images, const float* data, int64_t tile, int64_t top,
                int64_t left, float* outside) const {
    const int64_t band = tile / across_;
    const int64_t first_y = band % down_ * side_ - top;
    const int64_t first_x = tile % across_ * side_ - left;
    Square pixels;  // NOLINT(*-member-init): the loops read only the first side * side.
    for (int64_t i = 0, y = first_y; i < side; ++i, ++y) {
      float* line = const_cast<float*>(data) +
                    (band / down_ * images.height + y) * images.width * images.channels;
      const bool is_inside = y >= 0 && y < images.height;
      for (int64_t j = 0, x = first_x; j < side; ++j, ++x)
        pixels[i * side + j] =
            is_inside && x >= 0 && x < images.width ? line + x * images.channels : outside;
    }
    return pixels;
  }

  Region lines(const Images& images, const float* data, Range tiles, int64_t top,
               int64_t side) const {
    if (tiles.size() <= 0) return {};
    const auto line_of = [&](int64_t tile, int64_t offset) {
      const int64_t band = tile / across_;
      return band / down_ * images.height +
             std::clamp<int64_t>(band % down_ * side_ - top + offset, 0, images.height);
    };
    const int64_t first = line_of(tiles.begin, 0);
    const int64_t line = images.width * images.channels;
    const int64_t count = line_of(tiles.end - 1, side) - first;
    if (tiles.size() >= across_) return {data + first * line, count, line, line};
    const int64_t skipped = tiles.begin % across_ * side_ * images.channels;
    return {data + first * line + skipped, std::min(count, side),
            std::min(line - skipped, tiles.size() * side_ * images.channels), line};
  }

  int64_t side_;  // Of a tile.
  int64_t top_, left_, down_, across_;
};

// The floats from one point's array to the next. With a spare cache line, or all 36 would fall in
// the same cache sets.
inline int64_t point_stride(int64_t floats) { return padded_floats(floats + 1); }

}  // namespace onnxtrain::cpu
