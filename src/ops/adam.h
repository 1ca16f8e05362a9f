#pragma once

#include "ir/op.h"

namespace onnxtrain::ops {

// weights, gradient, mean, square, then the scalars of AdamFactors -> weights, mean, square
extern const Op& kAdam;

template <class T>
struct AdamFactors {
  T beta1, intake1;  // The shares of the old mean and of the gradient.
  T beta2, intake2;
  T step_size, epsilon, decay;
};

// `slots` has the mean and the square, and for AMSGrad the greatest square so far. Gives the new
// weights, then the new slots.
Values adam_step(const AdamFactors<Value>& factors, Value weights, Value gradient,
                 const Values& slots);

}  // namespace onnxtrain::ops
