#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/shape.h"

namespace onnxtrain::cpu {

// Some rows of `width` floats.
struct Region {
  const float* data;
  int64_t rows, width, stride;
};

// Fetches what a kernel needs next into the cache, a few lines at a time while it computes. Time
// is counted in vector multiply-adds, or the like.
class Lookahead {  // NOLINT(*-member-init): a region is set when it is added.
 public:
  // Forgets what has not been fetched yet.
  void clear() { count_ = current_ = lines_ = left_in_row_ = rows_left_ = credit_ = elapsed_ = 0; }

  // It is only a hint, so regions beyond the first few are ignored.
  void add(Region region) {
    if (region.rows <= 0 || region.width <= 0 || count_ == std::ssize(regions_)) return;
    if (region.stride == region.width) region = {region.data, 1, region.rows * region.width};
    regions_[count_++] = region;
    lines_ += region.rows * ceil_div(region.width, kLineFloats);
  }

  // Sets the pace so that all is fetched in this time, if memory can keep up.
  void spread_over(int64_t time) {
    pace_ = std::max(time / std::max<int64_t>(lines_, 1), kFastestPace);
  }

  int64_t elapsed() const { return elapsed_; }

  void advance(int64_t time) {
    elapsed_ += time;
    if (lines_ == 0) return;
    for (credit_ += time; credit_ >= pace_ && lines_ > 0; credit_ -= pace_, --lines_) {
      if (left_in_row_ == 0) start_row();
      __builtin_prefetch(next_, /*rw=*/0, /*locality=*/2);
      next_ += kLineFloats;
      --left_in_row_;
    }
  }

 private:
  static constexpr int64_t kLineFloats = 16;
  static constexpr int64_t kFastestPace = 12;

  void start_row() {
    if (rows_left_ == 0) rows_left_ = regions_[current_++].rows;
    const Region& region = regions_[current_ - 1];
    next_ = region.data + (region.rows - rows_left_--) * region.stride;
    left_in_row_ = ceil_div(region.width, kLineFloats);
  }

  std::array<Region, 25> regions_;  // One for each tap of a 5x5 kernel.
  int64_t count_ = 0, current_ = 0;
  const float* next_ = nullptr;
  int64_t lines_ = 0, left_in_row_ = 0, rows_left_ = 0;
  int64_t pace_ = kFastestPace, credit_ = 0, elapsed_ = 0;
};

}  // namespace onnxtrain::cpu
