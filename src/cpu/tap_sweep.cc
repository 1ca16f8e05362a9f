#include "cpu/tap_sweep.h"

namespace onnxtrain::cpu {
namespace {

using ops::WindowSizes;

int64_t first_pixel(const Patches& patches, int axis, int64_t place) {
  return place * patches.strides[axis] + patches.offsets[axis];
}

Range taps_inside(const Patches& patches, int axis, int64_t place) {
  const int64_t first = first_pixel(patches, axis, place);
  const int64_t dilation = patches.dilations[axis];
  const int64_t room = std::max<int64_t>(patches.image[axis] - first, 0);
  const int64_t taps = patches.taps[axis];
  return {first<0 ? ceil_div(-first, dilation) : 0, room>(taps - 1) * dilation
              ? taps
              : ceil_div(room, dilation)};
}

}  // namespace

TapSweep::TapSweep(const std::vector<Stencil>& stencils, int64_t images, Widths widths,
                   ThreadPool& pool)
    : widths_(widths), tasks_(pool, 0, 0) {
  int64_t work = 0;
  for (const Stencil& stencil : stencils) {
    const Patches& patches = stencil.patches;
    Range previous;
    for (int64_t place = 0; place < patches.grid[2]; ++place) {
      const Range taps = taps_inside(patches, 2, place);
      if (place == 0 || taps.begin != previous.begin || taps.end != previous.end)
        parts_.push_back({stencil, {place, place}});
      ++parts_.back().pixels.end;
      previous = taps;
    }
    const Triple lines{patches.grid[0], patches.grid[1], ceil_div(patches.grid[2], kLongestRun)};
    std::ranges::transform(lines_, lines, lines_.begin(), std::ranges::max);
    const int64_t taps = WindowSizes::volume(patches.taps);
    most_taps_ = std::max(most_taps_, padded_floats(taps));
    work +=
        images * WindowSizes::volume(patches.grid) * (patches.pixel_stride * taps + widths.result);
  }
  tasks_ = Tasks(pool, images * WindowSizes::volume(lines_), work);
}

TapRun TapSweep::run_at(const Part& part, const Triple& place, int64_t* offsets) const {
  const Stencil& stencil = part.stencil;
  const Patches& p = stencil.patches;
  const int64_t channels = p.pixel_stride;
  const auto pixel = [&](int axis, int64_t tap) {
    return first_pixel(p, axis, place[axis]) + tap * p.dilations[axis];
  };
  const std::array inside{taps_inside(p, 0, place[0]), taps_inside(p, 1, place[1]),
                          taps_inside(p, 2, place[2])};
  int64_t* weight_offsets = offsets + most_taps_;
  int64_t count = 0;
  for (int64_t i = inside[0].begin; i < inside[0].end; ++i) {
    for (int64_t j = inside[1].begin; j < inside[1].end; ++j) {
      const int64_t line = (pixel(0, i) * p.image[1] + pixel(1, j)) * p.image[2];
      for (int64_t k = inside[2].begin; k < inside[2].end; ++k, ++count) {
        offsets[count] = (line + pixel(2, k)) * channels;
        weight_offsets[count] = stencil.kernel_tap(Triple{i, j, k}) * widths_.tap;
      }
    }
  }
  return {.x_offsets = offsets,
          .weight_offsets = weight_offsets,
          .taps = count,
          .pixels = std::min(part.pixels.end - place[2], kLongestRun),
          .channels = channels,
          .x_step = p.strides[2] * channels,
          .y_step = stencil.pixel_step[2] * widths_.result};
}

}  // namespace onnxtrain::cpu
