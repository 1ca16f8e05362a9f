#include "cpu/depthwise.h"

#include <cstring>

#include "cpu/accumulate.h"
#include "ops/elementwise.h"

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

TapSweep::TapSweep(const std::vector<Stencil>& stencils, int64_t images, ThreadPool& pool)
    : tasks_(pool, 0, 0) {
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
    work += images * WindowSizes::volume(patches.grid) * patches.pixel_stride * (taps + 1);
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
        weight_offsets[count] = stencil.kernel_tap(Triple{i, j, k}) * channels;
      }
    }
  }
  return {.x_offsets = offsets,
          .weight_offsets = weight_offsets,
          .taps = count,
          .pixels = std::min(part.pixels.end - place[2], kLongestRun),
          .channels = channels,
          .x_step = p.strides[2] * channels,
          .y_step = stencil.pixel_step[2] * channels};
}

Kernel prepare_depthwise(TapSweep sweep, const Signature& signature) {
  const int64_t scratch_bytes = sweep.scratch_bytes();
  return {[sweep = std::move(sweep), inputs = signature.inputs.size(),
           depthwise = tap_loops().depthwise](Buffers buffers, std::byte* scratch) {
            const float* weights = inputs > 1 ? buffers.in<float>(1) : nullptr;
            const float* bias = inputs > 2 ? buffers.in<float>(2) : nullptr;
            sweep.for_each_run(scratch, [&](const TapRun& run, int64_t x, int64_t y, int64_t) {
              depthwise(run, buffers.in<float>(0) + x, weights, bias, buffers.out<float>() + y);
            });
          },
          scratch_bytes};
}

// Each task sums the gradient for its own lines.
Kernel prepare_depthwise_weight_grad(TapSweep sweep, const Signature& signature) {
  const int64_t size = signature.outputs[0].size();
  const int64_t stride = padded_floats(size);
  const int64_t sums_bytes = float_bytes(sweep.tasks() * stride);
  const int64_t scratch_bytes = sums_bytes + sweep.scratch_bytes();
  return {[=, sweep = std::move(sweep), add = Accumulate(ops::kAdd),
           weight_grad = tap_loops().depthwise_weight_grad](Buffers buffers, std::byte* scratch) {
            auto* sums = static_cast<float*>(std::memset(scratch, 0, sums_bytes));
            sweep.for_each_run(scratch + sums_bytes,
                               [&](const TapRun& run, int64_t x, int64_t y, int64_t task) {
                                 weight_grad(run, buffers.in<float>(0) + x,
                                             buffers.in<float>(1) + y, sums + task * stride);
                               });
            std::copy_n(sums, size, buffers.out<float>());
            for (int64_t task = 1; task < sweep.tasks(); ++task)
              add(buffers.out<float>(), sums + task * stride, size);
          },
          scratch_bytes};
}

}  // namespace onnxtrain::cpu
