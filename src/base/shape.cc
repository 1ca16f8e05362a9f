#include "base/shape.h"

#include <cstring>
#include <numeric>

#include "base/error.h"

namespace onnxtrain {
namespace {

// The elements need not be aligned, so each moves by a memcpy of constant size.
template <int64_t kSize>
void copy_runs(const StridedWalk& walk, const void* from, void* to, int64_t begin, int64_t end) {
  const int64_t from_step = walk.inner().from_stride * kSize;
  const int64_t to_step = walk.inner().to_stride * kSize;
  walk.for_each_run(begin, end, [&](int64_t from_offset, int64_t to_offset, int64_t count) {
    const auto* source = static_cast<const std::byte*>(from) + from_offset * kSize;
    auto* target = static_cast<std::byte*>(to) + to_offset * kSize;
    if (from_step == kSize && to_step == kSize) {
      std::memcpy(target, source, count * kSize);
    } else if (from_step == 0 && to_step == kSize) {
      std::array<std::byte, kSize> element{};
      std::memcpy(element.data(), source, kSize);
      for (int64_t i = 0; i < count; ++i) std::memcpy(target + i * kSize, element.data(), kSize);
    } else {
      for (int64_t i = 0; i < count; ++i) {
        std::memcpy(target + i * to_step, source + i * from_step, kSize);
      }
    }
  });
}

}  // namespace

int64_t element_count(std::span<const int64_t> shape) {
  constexpr int64_t kMostElements = int64_t{1} << 48;
  if (shape.size() > kMaxRank) {
    fail("a tensor has {} axes, and at most {} are supported", shape.size(), kMaxRank);
  }
  int64_t count = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    if (size < 0) fail("shape {} has a negative size", to_string(shape));
    empty |= size == 0;
    if (__builtin_mul_overflow(count, std::max<int64_t>(size, 1), &count) ||
        count > kMostElements) {
      fail("shape {} has more elements than memory can hold", to_string(shape));
    }
  }
  return empty ? 0 : count;
}

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size());
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return strides;
}

Shape axis_range(int64_t first, int64_t last) {
  Shape axes(std::max<int64_t>(last - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Shape inverse_order(const Shape& order) {
  Shape inverse(order.size());
  for (size_t i = 0; i < order.size(); ++i) inverse[order[i]] = static_cast<int64_t>(i);
  return inverse;
}

Layout Layout::dense(DType dtype, Shape shape) {
  element_count(shape);
  Shape strides = dense_strides(shape);
  return {dtype, std::move(shape), std::move(strides)};
}

bool Layout::is_dense() const {
  int64_t expected = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] > 1 && strides[axis] != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

Shape Layout::strides_over(const Shape& target) const {
  Shape result(target.size(), 0);
  const size_t added = target.size() - shape.size();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 1) result[added + axis] = strides[axis];
  }
  return result;
}

StridedWalk::StridedWalk(const Shape& shape, const Shape& from_strides, const Shape& to_strides)
    : size_(element_count(shape)) {
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] == 1) continue;
    const Axis axis{shape[i], from_strides[i], to_strides[i]};
    if (!axes_.empty() && axes_.back().from_stride == axis.from_stride * axis.size &&
        axes_.back().to_stride == axis.to_stride * axis.size) {
      axes_.back() = {axes_.back().size * axis.size, axis.from_stride, axis.to_stride};
    } else {
      axes_.push_back(axis);
    }
  }
  if (axes_.empty()) axes_.push_back({1, 1, 1});
}

int64_t StridedWalk::from_offset(int64_t position) const {
  int64_t offset = 0;
  for (auto axis = axes_.rbegin(); axis != axes_.rend(); position /= axis->size, ++axis) {
    offset += position % axis->size * axis->from_stride;
  }
  return offset;
}

void StridedWalk::copy(const void* from, void* to, size_t element_size, int64_t begin,
                       int64_t end) const {
  const auto copy_all = element_size == 4   ? copy_runs<4>
                        : element_size == 8 ? copy_runs<8>
                        : element_size == 2 ? copy_runs<2>
                                            : copy_runs<1>;
  copy_all(*this, from, to, begin, end);
}

}  // namespace onnxtrain
