#include "cpu/tap_sweep.h"

#include "cpu/simd/simd.h"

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

// The places along an axis, cut wherever the taps inside the image change.
std::vector<Range> even_stretches(const Patches& patches, int axis) {
  std::vector<Range> stretches;
  Range previous;
  for (int64_t place = 0; place < patches.grid[axis]; ++place) {
    const Range taps = taps_inside(patches, axis, place);
    if (place == 0 || taps.begin != previous.begin || taps.end != previous.end)
      stretches.push_back({place, place});
    ++stretches.back().end;
    previous = taps;
  }
  return stretches;
}

// Those of `places` whose results are among `pixels`.
Range places_among(const Stencil& stencil, int axis, Range places, Range pixels) {
  const int64_t step = stencil.pixel_step[axis];
  const auto first_from = [&](int64_t pixel) {
    return step == 1 ? pixel : ceil_div(pixel - stencil.first_pixel[axis], step);
  };
  return {std::max(places.begin, first_from(pixels.begin)),
          std::min(places.end, first_from(pixels.end))};
}

}  // namespace

TapSweep::TapSweep(std::vector<Stencil> stencils, Widths widths)
    : stencils_(std::move(stencils)), widths_(widths) {
  for (size_t i = 0; i < stencils_.size(); ++i) {
    const Patches& patches = stencils_[i].patches;
    const std::vector<Range> across = even_stretches(patches, 2);
    for (const Range lines : even_stretches(patches, 1)) {
      for (const Range places : across) parts_.push_back({i, lines, places});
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
    lines.end = std::max(lines.end, first_pixel(patches, 1, bottom) +
                                        (patches.taps[1] - 1) * patches.dilations[1] + 1);
  }
  const int64_t begin = first / result[1] * image[1] + std::max<int64_t>(lines.begin, 0);
  const int64_t end = last / result[1] * image[1] + std::min(lines.end, image[1]);
  return {begin * image[2], std::max(begin, end) * image[2]};
}

TapSweep::Area TapSweep::take_area(Range& results) const {
  const Triple& sizes = stencils_[0].result;
  const GridCursor first(sizes, results.begin);
  const auto [plane, line, pixel] = first.place;
  const int64_t whole_lines = pixel == 0 ? std::min(results.size() / sizes[2], sizes[1] - line) : 0;
  const Area area{first.image,
                  plane,
                  {line, line + std::max<int64_t>(whole_lines, 1)},
                  {pixel, std::min(sizes[2], pixel + results.size())}};
  results.begin += area.lines.size() * area.pixels.size();
  return area;
}

TapSweep::Runs TapSweep::runs_in(const Part& part, const Area& area, int64_t* offsets) const {
  const Stencil& stencil = stencils_[part.stencil];
  const Patches& patches = stencil.patches;
  const Range lines = places_among(stencil, 1, part.lines, area.lines);
  if (lines.size() <= 0) return {};
  const Range planes = places_among(stencil, 0, {0, patches.grid[0]}, {area.plane, area.plane + 1});
  const Range places = places_among(stencil, 2, part.places, area.pixels);
  if (planes.size() <= 0 || places.size() <= 0) return {};

  const Triple first{planes.begin, lines.begin, places.begin};
  Runs runs{.run = {.x_offsets = offsets,
                    .weight_offsets = offsets + most_taps_,
                    .taps = list_taps(stencil, first, offsets),
                    .pixels = places.size(),
                    .channels = patches.pixel_stride,
                    .x_step = patches.strides[2] * patches.pixel_stride,
                    .y_step = stencil.pixel_step[2] * widths_.result},
            .count = lines.size(),
            .x = area.image * WindowSizes::volume(patches.image) * patches.pixel_stride,
            .y = stencil.result_pixel(area.image, first) * widths_.result,
            .x_step = patches.strides[1] * patches.image[2] * patches.pixel_stride,
            .y_step = stencil.pixel_step[1] * stencil.result[2] * widths_.result};
  if (places.size() < std::min<int64_t>(lines.size(), kTileRows)) {
    std::swap(runs.run.pixels, runs.count);
    std::swap(runs.run.x_step, runs.x_step);
    std::swap(runs.run.y_step, runs.y_step);
  }
  return runs;
}

int64_t TapSweep::list_taps(const Stencil& stencil, const Triple& place, int64_t* offsets) const {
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
  return count;
}

}  // namespace onnxtrain::cpu
