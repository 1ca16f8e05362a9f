#include <bit>

#include "base/error.h"
#include "onnx/node.h"
#include "onnx/tensors.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduce.h"

// Pack and Unpack. Both regroup digits twice: between codes and groups of them, and between those
// groups' bits and words. The least significant digit always comes first.
namespace onnxtrain {
namespace {

using namespace ops;

// How a number is written: `count` digits in base `radix`.
struct Digits {
  int64_t radix;
  int64_t count;

  Shape powers() const {
    Shape values{1};
    while (std::ssize(values) <= count) values.push_back((Dim(values.back()) * radix).hint());
    return values;
  }

  Value place_values(Graph& graph) const {
    return slice_axis(constant(graph, Tensor({count + 1}, powers())), 0, 0, count);
  }
  Digits in_binary() const {
    return {2, static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(powers().back() - 1)))};
  }
};

Digits code_groups(const OnnxNode& node) {
  const Digits digits =
      node.has("bits") ? Digits{int64_t{1} << std::clamp<int64_t>(node.integer("bits"), 0, 9), 1}
                       : Digits{node.integer("radix"), node.integer("group_size")};
  if (digits.radix < 2 || digits.radix > 256 || digits.count < 1)
    fail("its bits, radix or group_size is out of range");
  return digits;
}

Digits word_bits(DType word) { return {2, static_cast<int64_t>(size_of(word)) * 8}; }

// Along the last axis, with zeros to fill the last number.
Value from_digits(Value x, const Digits& digits) {
  Dims shape = x.shape();
  const Dim numbers = ceil_div(shape.back(), digits.count);
  shape.back() = numbers * digits.count;
  x = pad(x, Dims(x.rank()), shape, Shape(x.rank(), 1));
  shape.back() = numbers;
  shape.emplace_back(digits.count);
  return squeeze(reduce_sum(reshape(x, shape) * digits.place_values(x.graph()), {-1}), {-1});
}

Value to_digits(Value x, const Digits& digits) {
  Dims shape = x.shape();
  shape.back() = shape.back() * digits.count;
  return reshape(remainder(unsqueeze(x, -1) / digits.place_values(x.graph()),
                           static_cast<double>(digits.radix)),
                 shape);
}

Value rows_of(const OnnxNode& node) {
  return cast(move_axis(node.input(0), node.integer("axis", -1), -1), DType::kInt64);
}

Results lower_pack(const OnnxNode& node) {
  const Digits group = code_groups(node);
  const DType word = require_dtype(node.integer("output_type", onnx_number(DType::kUInt8)));
  const Value words =
      from_digits(to_digits(from_digits(rows_of(node), group), group.in_binary()), word_bits(word));
  return {move_axis(cast(words, word), -1, node.integer("axis", -1))};
}

Results lower_unpack(const OnnxNode& node) {
  const Digits group = code_groups(node);
  const Dim count = require_sizes(reshape(node.input(1), {}))[0];
  const Value codes = to_digits(
      from_digits(to_digits(rows_of(node), word_bits(node.input(0).dtype())), group.in_binary()),
      group);
  return {move_axis(cast(slice_axis(codes, -1, 0, count), DType::kUInt8), -1,
                    node.integer("axis", -1))};
}

const bool kAdded = add_lowerings({{"Pack", lower_pack}, {"Unpack", lower_unpack}});

}  // namespace
}  // namespace onnxtrain
