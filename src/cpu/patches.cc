#include "cpu/patches.h"

#include <cstring>
#include <numeric>

namespace onnxtrain::cpu {
namespace {

using ops::WindowSizes;

constexpr Triple kOnes{1, 1, 1};

Stencil stride_phase(const WindowSizes& window, int64_t channels, const Triple& remainder) {
  Stencil phase{.patches = {.strides = kOnes,
                            .image = window.output,
                            .channels = channels,
                            .pixel_stride = channels * window.groups},
                .result = window.input,
                .first_pixel = remainder,
                .pixel_step = window.strides,
                .kernel = window.kernel};
  Patches& patches = phase.patches;
  for (int axis = 0; axis < ops::kMostWindowAxes; ++axis) {
    const int64_t stride = window.strides[axis];
    const int64_t dilation = window.dilations[axis];
    const int64_t shift = remainder[axis] + window.padding[axis];
    const int64_t period = stride / std::gcd(stride, dilation);
    int64_t tap = window.kernel[axis] - 1;
    while (tap >= 0 && (shift - tap * dilation) % stride != 0) --tap;
    phase.first_tap[axis] = tap;
    phase.tap_step[axis] = -period;
    patches.grid[axis] = ceil_div(window.input[axis] - remainder[axis], stride);
    patches.taps[axis] = tap < 0 ? 0 : tap / period + 1;
    patches.dilations[axis] = period * dilation / stride;
    patches.offsets[axis] = (shift - tap * dilation) / stride;
  }
  return phase;
}

}  // namespace

Stencil Stencil::forward(const WindowSizes& window, int64_t channels) {
  const Triple offsets{-window.padding[0], -window.padding[1], -window.padding[2]};
  return {.patches = {window.output, window.kernel, window.strides, window.dilations, offsets,
                      window.input, channels, channels * window.groups},
          .result = window.output,
          .pixel_step = kOnes,
          .kernel = window.kernel,
          .tap_step = kOnes};
}

std::vector<Stencil> Stencil::transposed(const WindowSizes& window, int64_t channels) {
  Triple remainders{};
  std::ranges::transform(window.strides, window.input, remainders.begin(), std::ranges::min);
  std::vector<Stencil> phases;
  for (int64_t i = 0; i < WindowSizes::volume(remainders); ++i)
    phases.push_back(stride_phase(window, channels, WindowSizes::unravel(i, remainders)));
  return phases;
}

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
