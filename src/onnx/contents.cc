#include "onnx/contents.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace onnxtrain {
namespace {

// Older attention masks add -10000, and float16 ones -65504.
constexpr double kMaskedScore = -9000;
// Tables may be stored in 16 bits.
constexpr double kTableTolerance = 1e-2;
constexpr int64_t kTableRowsChecked = 8;

template <class Test>
bool holds_for_each(int64_t count, const Test& test) {
  for (int64_t i = 0; i < count; ++i) {
    if (!test(i)) return false;
  }
  return true;
}

}  // namespace

bool is_uniform(const Tensor& tensor) {
  return holds_for_each(tensor.size(), [&](int64_t i) { return tensor.item(i) == tensor.item(); });
}

bool is_transpose(const Tensor& a, const Tensor& b) {
  if (a.dtype() != b.dtype() || b.rank() != 2 || a.shape() != Shape{b.shape()[1], b.shape()[0]})
    return false;
  const auto width = static_cast<int64_t>(size_of(a.dtype()));
  const int64_t rows = a.shape()[0];
  const int64_t columns = a.shape()[1];
  return holds_for_each(rows, [&](int64_t row) {
    return holds_for_each(columns, [&](int64_t column) {
      return std::memcmp(a.data() + (row * columns + column) * width,
                         b.data() + (column * rows + row) * width, width) == 0;
    });
  });
}

bool is_mask(const Tensor& tensor) {
  double other = 0;
  bool has_zero = false;
  const bool two_values = holds_for_each(tensor.size(), [&](int64_t i) {
    const double value = tensor.item(i);
    has_zero |= value == 0;
    if (other == 0) other = value;
    return value == 0 || value == other;
  });
  return two_values && (other < kMaskedScore || std::isinf(other) || (other == 1 && has_zero));
}

bool is_triangle(const Tensor& tensor) {
  const int64_t side = tensor.rank() < 2 ? 0 : tensor.shape().back();
  if (side < 3 || tensor.size() != side * side) return false;
  const double above = tensor.item(1);
  const double below = tensor.item(side);
  return (above == 0) != (below == 0) && holds_for_each(tensor.size(), [&](int64_t i) {
           return i / side == i % side || tensor.item(i) == (i / side < i % side ? above : below);
         });
}

bool is_sinusoid_table(const Tensor& tensor) {
  if (tensor.rank() < 2 || tensor.size() == 0) return false;
  const int64_t width = tensor.shape().back();
  const int64_t rows = std::min(tensor.size() / width, kTableRowsChecked);
  const auto follows = [&](double (*wave)(double)) {
    return holds_for_each(rows, [&](int64_t row) {
      return std::abs(tensor.item(row * width) - wave(static_cast<double>(row))) < kTableTolerance;
    });
  };
  return rows >= 4 && (follows([](double x) { return std::sin(x); }) ||
                       follows([](double x) { return std::cos(x); }));
}

bool is_frequency_ladder(const Tensor& tensor) {
  if (tensor.size() < 3 || std::ranges::max(tensor.shape()) != tensor.size()) return false;
  const double ratio = tensor.item(1);
  // Long-context models rescale the lower frequencies, so only the first steps are exact.
  return tensor.item() == 1 && ratio < 1 &&
         std::abs(tensor.item(2) - ratio * ratio) < kTableTolerance * ratio * ratio &&
         holds_for_each(
             tensor.size() - 1, [&](int64_t i) { return tensor.item(i + 1) <= tensor.item(i); });
}

int64_t only_zero_row(const Tensor& matrix) {
  const int64_t width = matrix.shape()[1];
  int64_t found = -1;
  for (int64_t row = 0; row < matrix.shape()[0]; ++row) {
    if (!holds_for_each(width, [&](int64_t i) { return matrix.item(row * width + i) == 0; }))
      continue;
    if (found >= 0) return -1;
    found = row;
  }
  return matrix.shape()[0] > 1 ? found : -1;
}

}  // namespace onnxtrain
