#pragma once

#include "onnxtrain/tensor.h"

// What a float tensor's values tell about it. Each test stops early on ordinary weights.
namespace onnxtrain {

// Whether all elements are the same.
bool is_uniform(const Tensor& tensor);

// Whether matrix `a` is exactly the transpose of `b`.
bool is_transpose(const Tensor& a, const Tensor& b);

// Zeros and either ones or one huge negative number; or only such a number.
bool is_mask(const Tensor& tensor);

// Square, with one value on one side of the diagonal and zeros on the other.
bool is_triangle(const Tensor& tensor);

// Whether row i starts with sin(i) or cos(i), as in sinusoidal and rotary position tables.
bool is_sinusoid_table(const Tensor& tensor);

// A vector that falls geometrically from one, as rotary frequencies do.
bool is_frequency_ladder(const Tensor& tensor);

// The only row of a matrix that is all zeros, or -1.
int64_t only_zero_row(const Tensor& matrix);

}  // namespace onnxtrain
