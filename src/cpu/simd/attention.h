#pragma once

#include <cstdint>

namespace onnxtrain::cpu {

// One query's scores. Its dropout draws the numbers of `key` from `position` on.
struct ScoreRow {
  float* scores;
  int64_t width;
  float dropout_rate;
  uint64_t key;
  int64_t position;
};

// What the backward pass knows of a row.
struct RowTotals {
  float shift;
  float inverse_total;
  float dropout_gain;
  float along_output;  // The output's product with its gradient.
};

struct AttentionLoops {
  // The width of a row without the minus infinities at its end.
  int64_t (*visible_width)(const float* bias, int64_t width);
  void (*scale)(float* x, float factor, int64_t count);
  float (*dot)(const float* a, const float* b, int64_t count);
  // Gives the greatest sum.
  float (*add_bias)(float* scores, const float* bias, int64_t width);
  // Leaves exp(score - shift), or zero where that is dropped. Gives the total before dropout.
  float (*exponentiate)(ScoreRow row, float shift);
  // Leaves the probabilities after dropout, and turns their gradient into that of the scores.
  void (*differentiate)(ScoreRow row, const float* bias, RowTotals totals, float* gradient);
};

const AttentionLoops& attention_loops();

}  // namespace onnxtrain::cpu
