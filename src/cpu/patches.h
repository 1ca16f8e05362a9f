#pragma once

#include "cpu/tasks.h"
#include "ops/window.h"

namespace onnxtrain::cpu {

using Triple = ops::WindowSizes::Triple;

// A place on a grid that is repeated for each image of a batch.
struct GridCursor {
  Triple grid;
  Triple place;
  int64_t image;

  GridCursor(const Triple& sizes, int64_t position)
      : grid(sizes),
        place(ops::WindowSizes::unravel(position % ops::WindowSizes::volume(sizes), sizes)),
        image(position / ops::WindowSizes::volume(sizes)) {}

  void advance() {
    for (int axis = 2; axis >= 0; --axis) {
      if (++place[axis] < grid[axis]) return;
      place[axis] = 0;
    }
    ++image;
  }
};

// The matrix that makes a convolution a product: a row for each place on a grid, and a column for
// each tap and channel. Along each axis, tap t of place p is pixel p * stride + t * dilation +
// offset, or zero outside the image.
struct Patches {
  Triple grid, taps, strides, dilations, offsets, image;
  int64_t channels;      // That one row takes from each pixel.
  int64_t pixel_stride;  // Greater than `channels` where there are groups.

  int64_t columns() const { return ops::WindowSizes::volume(taps) * channels; }

  // Copies the same columns from row after row.
  class Reader {
   public:
    Reader(const Patches& patches, const float* images, int64_t first_row, Range columns);

    void read_next(float* row);

   private:
    void read_line(const float* line, int64_t x, Range columns, float* row) const;

    const Patches& patches_;
    const float* images_;
    GridCursor cursor_;
    int64_t count_;
    int64_t line_columns_;  // A line is the taps along the last axis.
    int64_t first_line_z_, first_line_y_, first_column_;
  };
};

// Patches, with the pixel of the result that each row gives and the kernel's tap that each of
// their taps stands for.
struct Stencil {
  Patches patches;
  Triple result, first_pixel, pixel_step;
  Triple kernel, first_tap, tap_step;

  // `channels` counts those that are read, in one group.
  static Stencil forward(const ops::WindowSizes& window, int64_t channels);
  // One for each remainder of the input's pixels modulo the strides, the largest grid first. The
  // same taps reach all those pixels, so their gradient is a convolution of stride one, and no
  // zeros are multiplied.
  static std::vector<Stencil> transposed(const ops::WindowSizes& window, int64_t channels);

  static std::vector<Stencil> of(const ops::WindowSizes& window, int64_t channels, bool transpose) {
    return transpose ? transposed(window, channels) : std::vector{forward(window, channels)};
  }

  int64_t kernel_tap(const Triple& tap) const {
    return position(0, tap, kernel, first_tap, tap_step);
  }
  int64_t result_pixel(int64_t image, const Triple& place) const {
    return position(image, place, result, first_pixel, pixel_step);
  }

 private:
  static int64_t position(int64_t outer, const Triple& place, const Triple& sizes,
                          const Triple& first, const Triple& step) {
    for (int axis = 0; axis < ops::kMostWindowAxes; ++axis)
      outer = outer * sizes[axis] + first[axis] + place[axis] * step[axis];
    return outer;
  }
};

}  // namespace onnxtrain::cpu
