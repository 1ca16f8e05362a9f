#pragma once

#include <cstdint>

#include "cpu/simd/lookahead.h"

// The innermost loops of the ops that combine a few pixels, the taps, channel by channel.
namespace onnxtrain::cpu {

// Rows [first, last) of a blend, whose places and weights are [taps, rows].
struct BlendRows {
  const int64_t* places;
  int64_t taps, rows, width;
  int64_t first, last;
};

// Evenly spaced output pixels that all read the same taps. Offsets and steps count floats.
struct TapRun {
  const int64_t* x_offsets;       // For each tap, at the first pixel.
  const int64_t* weight_offsets;  // For each tap.
  int64_t taps, pixels, channels;
  int64_t x_step, y_step;
  Lookahead* ahead;
};

struct TapLoops {
  void (*blend)(const BlendRows& rows, const float* table, const float* weights, float* y);
  // The transpose of `blend`. It adds to the table, and only to its places [first, last).
  void (*spread)(const BlendRows& rows, const float* y, const float* weights, int64_t first,
                 int64_t last, float* table);
  // Adds to each tap's weight the dot product of its rows of the table and of y.
  void (*correlate)(const BlendRows& rows, const float* table, const float* y, float* weights);

  // y = bias + the sum over taps of x * weights. Null weights are ones, and a null bias zero.
  void (*depthwise)(const TapRun& run, const float* x, const float* weights, const float* bias,
                    float* y);
  // weights += the sum over pixels of x * y.
  void (*depthwise_weight_grad)(const TapRun& run, const float* x, const float* y, float* weights);
};

const TapLoops& tap_loops();

}  // namespace onnxtrain::cpu
