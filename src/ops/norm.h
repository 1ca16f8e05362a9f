#pragma once

#include "ir/op.h"

// Normalisation composites. `scale` and `bias` are vectors along the last axis. Only the first
// output carries a gradient: the statistics are for the backward pass and for running averages.
namespace onnxtrain::ops {

extern const Op& kLayerNorm;      // x, scale, bias -> y, mean, 1 / deviation. floats: epsilon
extern const Op& kLayerNormGrad;  // gradient, x, scale, mean, 1 / deviation -> the three gradients
extern const Op& kBatchNorm;      // x, scale, bias -> y, mean, variance. floats: epsilon

// Normalises each row.
Value layer_norm(Value x, Value scale, Value bias, double epsilon);

struct BatchNormResult {
  Value y;
  Value mean;
  Value variance;  // Biased: divided by the number of rows.
};

// Normalises each column by its own statistics.
BatchNormResult batch_norm(Value x, Value scale, Value bias, double epsilon);

// Normalises each column by the statistics given.
Value normalize(Value x, Value scale, Value bias, Value mean, Value variance, double epsilon);

}  // namespace onnxtrain::ops
