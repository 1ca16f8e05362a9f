#pragma once

#include <algorithm>
#include <span>

#include "cpu/tasks.h"

namespace onnxtrain::cpu {

// Where the tokens of one of attention's heads lie.
struct HeadPlace {
  int64_t row = 0;  // Of the batch.
  int64_t head = 0;
  // The rest are for packed tokens: the row's first one, where that is packed, and how many follow.
  int64_t first = 0;
  int64_t start = 0;
  int64_t length = 0;

  // Rows differ in length, so each of `threads` runs of indices has some heads of every row. Within
  // a run a row's heads stay together, since they are neighbours in memory.
  static HeadPlace shared_out(int64_t index, int64_t rows, int64_t heads, int64_t threads) {
    Range own;
    for (int64_t part = 0; index >= own.end * rows; ++part) own = part_of(heads, threads, part);
    const int64_t within = index - own.begin * rows;
    return {within / own.size(), own.begin + within % own.size()};
  }

  HeadPlace among(std::span<const int64_t> places, int64_t row_length) const {
    const auto begin = std::ranges::lower_bound(places, row * row_length);
    const auto end = std::ranges::lower_bound(places, (row + 1) * row_length);
    return {row, head, begin == end ? 0 : *begin % row_length, begin - places.begin(), end - begin};
  }
};

}  // namespace onnxtrain::cpu
