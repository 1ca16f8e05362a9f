#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <utility>

#include "onnxtrain/tensor.h"

namespace onnxtrain {

constexpr int kMaxRank = 16;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }
constexpr int64_t floor_div(int64_t a, int64_t b) {
  return a / b - static_cast<int64_t>(a % b != 0 && (a < 0) != (b < 0));
}

// Throws for a negative size, too many axes or more elements than memory could hold.
int64_t element_count(std::span<const int64_t> shape);

Shape dense_strides(const Shape& shape);

// first, first + 1, ..., last - 1
Shape axis_range(int64_t first, int64_t last);
Shape inverse_order(const Shape& order);

template <class T>
std::vector<T> permute(const std::vector<T>& items, const Shape& order) {
  std::vector<T> result;
  result.reserve(order.size());
  for (const int64_t axis : order) result.push_back(items[axis]);
  return result;
}

// Where the elements of an array lie. Strides count elements, and may be zero or negative.
struct Layout {
  DType dtype = DType::kFloat32;
  Shape shape;
  Shape strides;

  static Layout dense(DType dtype, Shape shape);

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t size() const { return element_count(shape); }
  int64_t byte_size() const { return size() * static_cast<int64_t>(size_of(dtype)); }
  bool is_dense() const;
  // The strides that repeat this array over `target`, by NumPy's rule.
  Shape strides_over(const Shape& target) const;
};

// Visits the positions of a shape in row-major order, in two strided arrays at once. Axes that
// are contiguous in both are merged, so that the runs along the last axis are as long as can be.
class StridedWalk {
 public:
  struct Axis {
    int64_t size;
    int64_t from_stride;
    int64_t to_stride;
  };

  StridedWalk() = default;
  StridedWalk(const Shape& shape, const Shape& from_strides, const Shape& to_strides);

  int64_t size() const { return size_; }
  const std::vector<Axis>& axes() const { return axes_; }
  const Axis& inner() const { return axes_.back(); }

  // Calls visit(from_offset, to_offset, count) for each run among positions [begin, end).
  template <class Visit>
  void for_each_run(int64_t begin, int64_t end, Visit&& visit) const {
    if (begin >= end) return;
    std::array<int64_t, kMaxRank> index;  // NOLINT(*-member-init): the first `rank` are set.
    const int last = static_cast<int>(axes_.size()) - 1;
    int64_t from = 0;
    int64_t to = 0;
    const auto move = [&](int axis, int64_t steps) {
      index[axis] += steps;
      from += steps * axes_[axis].from_stride;
      to += steps * axes_[axis].to_stride;
    };
    int64_t rest = begin;
    for (int axis = last; axis >= 0; --axis) {
      index[axis] = 0;
      move(axis, rest % axes_[axis].size);
      rest /= axes_[axis].size;
    }
    while (begin < end) {
      const int64_t count = std::min(end - begin, axes_[last].size - index[last]);
      visit(from, to, count);
      begin += count;
      move(last, count);
      for (int axis = last; axis > 0 && index[axis] == axes_[axis].size; --axis) {
        move(axis, -axes_[axis].size);
        move(axis - 1, 1);
      }
    }
  }

  // Where one position lies in the first array.
  int64_t from_offset(int64_t position) const;

  // Copies positions [begin, end), each of `element_size` bytes.
  void copy(const void* from, void* to, size_t element_size, int64_t begin, int64_t end) const;
  void copy(const void* from, void* to, size_t element_size) const {
    copy(from, to, element_size, 0, size_);
  }

  // Adds positions [begin, end) of one array to the other.
  template <class T>
  void add(const T* from, T* to, int64_t begin, int64_t end) const {
    const Axis step = inner();
    for_each_run(begin, end, [&](int64_t source, int64_t target, int64_t count) {
      for (int64_t i = 0; i < count; ++i)
        to[target + i * step.to_stride] += from[source + i * step.from_stride];
    });
  }

 private:
  std::vector<Axis> axes_;
  int64_t size_ = 0;
};

}  // namespace onnxtrain
