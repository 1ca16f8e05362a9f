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

  TapSweep(const std::vector<Stencil>& stencils, int64_t images, Widths widths, ThreadPool& pool);

  int64_t tasks() const { return tasks_.count(); }
  int64_t scratch_bytes() const { return tasks() * 2 * most_taps_ * int64_t{sizeof(int64_t)}; }

  // Calls visit(run, offset of its image, offset of its first result, task), on all threads.
  template <class Visit>
  void for_each_run(std::byte* scratch, const Visit& visit) const {
    tasks_.run([&](Range lines, int64_t task) {
      int64_t* offsets = reinterpret_cast<int64_t*>(scratch) + task * 2 * most_taps_;
      if (lines.size() == 0) return;
      GridCursor line(lines_, lines.begin);
      for (int64_t left = lines.size(); left > 0; --left, line.advance()) {
        for (const Part& part : parts_) {
          const Patches& patches = part.stencil.patches;
          const Triple place{line.place[0], line.place[1],
                             part.pixels.begin + line.place[2] * kLongestRun};
          if (place[0] >= patches.grid[0] || place[1] >= patches.grid[1] ||
              place[2] >= part.pixels.end)
            continue;
          visit(run_at(part, place, offsets),
                line.image * ops::WindowSizes::volume(patches.image) * patches.pixel_stride,
                part.stencil.result_pixel(line.image, place) * widths_.result, task);
        }
      }
    });
  }

 private:
  // Long lines are cut, so that threads can share a single one.
  static constexpr int64_t kLongestRun = 256;

  // The places along the last axis of one stencil that have the same taps inside the image.
  struct Part {
    Stencil stencil;
    Range pixels;
  };

  TapRun run_at(const Part& part, const Triple& place, int64_t* offsets) const;

  Widths widths_;
  std::vector<Part> parts_;
  Triple lines_{1, 1, 1};
  int64_t most_taps_ = 0;
  Tasks tasks_;
};

}  // namespace onnxtrain::cpu
