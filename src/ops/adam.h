#pragma once

#include "ir/op.h"
#include "ops/round_at_random.h"

namespace onnxtrain::ops {

// weights, gradient, mean, square, then the scalars of AdamFactors -> weights, mean, square
extern const Op& kAdam;
// The same with a bfloat16 mean and square, and last the key of their draws. ints: the stream
extern const Op& kAdam16Bit;

template <class T>
struct AdamFactors {
  T beta1, intake1;  // The shares of the old mean and of the gradient.
  T beta2, intake2;
  T step_size, epsilon, decay;
};

// `slots` has the mean and the square, and for AMSGrad the greatest square so far. Gives the new
// weights, then the new slots. Slots in bfloat16 need `draws`.
Values adam_step(const AdamFactors<Value>& factors, Value weights, Value gradient,
                 const Values& slots, const Draws& draws = {});

}  // namespace onnxtrain::ops
