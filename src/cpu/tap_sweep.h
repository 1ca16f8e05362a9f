#pragma once

#include "cpu/patches.h"
#include "cpu/simd/taps.h"

namespace onnxtrain::cpu {

// Cuts the results of some stencils into runs of pixels that have the same taps inside the image.
class TapSweep {
 public:
  // The floats in each pixel of the result, and from one tap's weights to the next.
  struct Widths {
    int64_t result, tap;
  };

  TapSweep(std::vector<Stencil> stencils, Widths widths);

  // For each image, as `Tasks` counts it.
  int64_t work() const { return work_; }
  int64_t scratch_bytes() const { return 2 * most_taps_ * int64_t{sizeof(int64_t)}; }

  // The pixels that these results read. Both are counted across the batch, and windows are flat.
  Range reach(Range results) const;

  // Calls visit(run, offset of its image, offset of its first result) for these results.
  template <class Visit>
  void for_each_run(Range results, std::byte* scratch, const Visit& visit) const {
    if (results.size() == 0) return;
    const Triple& sizes = stencils_[0].result;
    GridCursor line({sizes[0], sizes[1], 1}, results.begin / sizes[2]);
    for (int64_t first = results.begin / sizes[2] * sizes[2]; first < results.end; first += sizes[2], line.advance()) {
      const Range within{results.begin - first, results.end - first};
      for (const Part& part : parts_) {
        const Stencil& stencil = stencils_[part.stencil];
        Triple place = line.place;
        const int64_t count = locate(part, within, place);
        if (count <= 0) continue;
        visit(run_at(stencil, place, count, reinterpret_cast<int64_t*>(scratch)),
              line.image * ops::WindowSizes::volume(stencil.patches.image) * stencil.patches.pixel_stride,
              stencil.result_pixel(line.image, place) * widths_.result);
      }
    }
  }

 private:
  // The places along the last axis of one stencil that have the same taps inside the image.
  struct Part {
    size_t stencil;
    Range places;
  };

  // Turns a line of the result into the part's first place among the pixels `within` that line.
  // Gives the number of such places.
  int64_t locate(const Part& part, Range within, Triple& place) const;
  TapRun run_at(const Stencil& stencil, const Triple& place, int64_t pixels, int64_t* offsets) const;

  std::vector<Stencil> stencils_;
  Widths widths_;
  std::vector<Part> parts_;
  int64_t most_taps_ = 0;
  int64_t work_ = 0;
};

}  // namespace onnxtrain::cpu
