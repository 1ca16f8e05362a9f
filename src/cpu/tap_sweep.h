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

  // Calls visit(run, offset of its source, offset of its first result) for these results.
  template <class Visit>
  void for_each_run(Range results, std::byte* scratch, const Visit& visit) const {
    while (results.size() > 0) {
      const Area area = take_area(results);
      for (const Part& part : parts_) {
        const Runs runs = runs_in(part, area, reinterpret_cast<int64_t*>(scratch));
        for (int64_t i = 0; i < runs.count; ++i)
          visit(runs.run, runs.x + i * runs.x_step, runs.y + i * runs.y_step);
      }
    }
  }

 private:
  // A rectangle of the result.
  struct Area {
    int64_t image, plane;
    Range lines, pixels;
  };
  // A rectangle of one stencil's places that have the same taps inside the image.
  struct Part {
    size_t stencil;
    Range lines, places;
  };
  // Evenly spaced runs, and the offsets of the first.
  struct Runs {
    TapRun run{};
    int64_t count = 0;
    int64_t x = 0, y = 0, x_step = 0, y_step = 0;
  };

  // Takes whole lines of one plane off the front of `results`, or else a part of one line.
  Area take_area(Range& results) const;
  // What the two share, as lines. A narrow edge is cut into columns instead.
  Runs runs_in(const Part& part, const Area& area, int64_t* offsets) const;
  // Lists the taps that are inside the image at a place, and gives their number.
  int64_t list_taps(const Stencil& stencil, const Triple& place, int64_t* offsets) const;

  std::vector<Stencil> stencils_;
  Widths widths_;
  std::vector<Part> parts_;
  int64_t most_taps_ = 0;
  int64_t work_ = 0;
};

}  // namespace onnxtrain::cpu
