#pragma once

#include "ir/op.h"

// Ops that carry a running value along an axis.
namespace onnxtrain::ops {

extern const Op& kLinearScan;     // terms, optionally factors. ints: the axis, and whether reversed
extern const Op& kRunningArgMax;  // Along the last axis.

// y[i] = factors[i] * y[i - 1] + terms[i], from y[-1] = 0.
Value linear_scan(Value factors, Value terms, int64_t axis);
Value running_sum(Value x, int64_t axis);

// For each element of a row, the position of the greatest up to it. NaN is the greatest.
Value running_arg_max(Value x);

}  // namespace onnxtrain::ops
