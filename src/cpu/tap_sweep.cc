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

TapSweep::TapSweep(std::vector<Stencil> stencils, Widths widths)
    : stencils_(std::move(stencils)), widths_(widths) {
  for (size_t i = 0; i < stencils_.size(); ++i) {
    const Patches& patches = stencils_[i].patches;
    Range previous;
    for (int64_t place = 0; place < patches.grid[2]; ++place) {
      const Range taps = taps_inside(patches, 2, place);
      if (place == 0 || taps.begin != previous.begin || taps.end != previous.end)
        parts_.push_back({i, {place, place}});
      ++parts_.back().places.end;
      previous = taps;
    }
    const int64_t taps = WindowSizes::volume(patches.taps);
    most_taps_ = std::max(most_taps_, padded_floats(taps));
    work_ += WindowSizes::volume(patches.grid) * (patches.pixel_stride * taps + widths.result);
  }
}

Range TapSweep::reach(Range results) const {
  const Triple& result = stencils_[0].result;
  const Triple& image = stencils_[0].patches.image;
  const int64_t first = results.begin / result[2];
  const int64_t last = (results.end - 1) / result[2];
  Range lines{image[1], 0};
  for (const Stencil& stencil : stencils_) {
    const Patches& patches = stencil.patches;
    const int64_t step = stencil.pixel_step[1];
    const int64_t top = -floor_div(stencil.first_pixel[1] - first % result[1], step);
    const int64_t bottom = floor_div(last % result[1] - stencil.first_pixel[1], step);
    lines.begin = std::min(lines.begin, first_pixel(patches, 1, top));
    lines.end = std::max(lines.end, first_pixel(patches, 1, bottom) + (patches.taps[1] - 1) * patches.dilations[1] + 1);
  }
  const int64_t begin = first / result[1] * image[1] + std::max<int64_t>(lines.begin, 0);
  const int64_t end = last / result[1] * image[1] + std::min(lines.end, image[1]);
  return {begin * image[2], std::max(begin, end) * image[2]};
}

int64_t TapSweep::locate(const Part& part, Range within, Triple& place) const {
  const Stencil& stencil = stencils_[part.stencil];
  for (const int axis : {0, 1}) {
    if (stencil.pixel_step[axis] == 1) continue;
    if (place[axis] % stencil.pixel_step[axis] != stencil.first_pixel[axis]) return 0;
    place[axis] /= stencil.pixel_step[axis];
  }
  if (within.begin <= 0 && within.end >= stencil.result[2]) {
    place[2] = part.places.begin;
    return part.places.size();
  }
  const auto first_from = [&](int64_t pixel) {
    return -floor_div(stencil.first_pixel[2] - pixel, stencil.pixel_step[2]);
  };
  place[2] = std::max(part.places.begin, first_from(within.begin));
  return std::min(part.places.end, first_from(within.end)) - place[2];
}

TapRun TapSweep::run_at(const Stencil& stencil, const Triple& place, int64_t pixels, int64_t* offsets) const {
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
          .pixels = pixels,
          .channels = channels,
          .x_step = p.strides[2] * channels,
          .y_step = stencil.pixel_step[2] * widths_.result};
}

}  // namespace onnxtrain::cpu
