#pragma once

#include "ir/op.h"

// Random ops. `key` is an int64 scalar that changes with each forward pass, and `stream` tells
// the nodes of a model apart.
namespace onnxtrain::ops {

// An element's position is its index times the strides, so it keeps its number when transposed.
// For packed tokens, each op has their places as a last input and their axis as a second int. A
// token's place then stands for its index along that axis.
extern const Op& kUniform;  // key. dims: the shape, then the strides. ints: the stream
extern const Op& kDropout;  // x, key. The same attributes, and floats: the rate

// float32 in [0, 1).
Value uniform(Value key, int64_t stream, const Dims& shape);

// The mask is never stored: the backward pass draws it again.
// For the first elements, along each axis, of an array of the shape `whole`: what its dropout gives
// them.
Value dropout_of_part(Value x, double rate, Value key, int64_t stream, const Dims& whole);
Value dropout(Value x, double rate, Value key, int64_t stream);

// For a kUniform node: where its elements lie in the stream of random numbers.
class RandomPositions {
 public:
  explicit RandomPositions(const Signature& signature);

  // From one element of a run to the next.
  int64_t step() const { return walk_.inner().from_stride; }

  // Calls visit(position, element, count) for each run among the elements [begin, end). `places`
  // is read only for packed tokens.
  template <class Visit>
  void for_each_run(int64_t begin, int64_t end, const int64_t* places, const Visit& visit) const {
    if (tokens_ == 0) return walk_.for_each_run(begin, end, visit);
    for (int64_t row = begin / row_size_; row * row_size_ < end; ++row) {
      const int64_t offset = places[row % tokens_] * token_stride_;
      walk_.for_each_run(
          std::max(begin, row * row_size_), std::min(end, (row + 1) * row_size_),
          [&](int64_t from, int64_t to, int64_t count) { visit(offset + from, to, count); });
    }
  }

 private:
  StridedWalk walk_;
  int64_t tokens_ = 0;
  int64_t token_stride_ = 0;
  int64_t row_size_ = 1;  // So many elements in a row belong to one token.
};

}  // namespace onnxtrain::ops
