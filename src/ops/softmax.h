#pragma once

#include "ir/op.h"

// Composites that normalise the last axis.
namespace onnxtrain::ops {

extern const Op& kSoftmax;      // ints: a MaskedRows
extern const Op& kSoftmaxGrad;  // y, gradient of y -> gradient of x
extern const Op& kLogSoftmax;
extern const Op& kCrossEntropy;  // logits, labels -> losses, log-probabilities

// What softmax gives for a row that is all minus infinity.
enum class MaskedRows : uint8_t { kNaN, kZero };

Value softmax(Value x, MaskedRows masked_rows = MaskedRows::kNaN);
Value log_softmax(Value x);

// For logits [..., classes] and checked labels [...], each label's negative log-probability.
Value cross_entropy(Value logits, Value labels);

}  // namespace onnxtrain::ops
