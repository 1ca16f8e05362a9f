#include "ops/movement.h"

#include <cstring>

#include "cpu/kernels.h"
#include "cpu/simd/simd.h"
#include "cpu/tasks.h"

namespace onnxtrain::cpu {
namespace {

// Copies one strided array to another, on all threads.
class StridedCopy {
 public:
  StridedCopy(const Layout& from, const Shape& to_strides, ThreadPool& pool)
      : walk_(from.shape, from.strides, to_strides),
        width_(size_of(from.dtype)),
        tasks_(pool, walk_.size(), walk_.size() * 2) {
    const auto contiguous = std::ranges::find(walk_.axes(), 1, &StridedWalk::Axis::from_stride);
    if (width_ == sizeof(float) && walk_.inner().to_stride == 1 &&
        contiguous < walk_.axes().end() - 1) {
      plan_transposes(contiguous - walk_.axes().begin(), pool);
    }
  }

  void operator()(const std::byte* from, std::byte* to) const {
    tasks_.run([&](Range part, int64_t) {
      if (loops_ == nullptr) {
        walk_.copy(from, to, width_, part.begin, part.end);
        return;
      }
      for (int64_t tile = part.begin; tile < part.end; ++tile) {
        transpose_tile(reinterpret_cast<const float*>(from), reinterpret_cast<float*>(to), tile);
      }
    });
  }

 private:
  static constexpr int64_t kTile = 64;

  // Where the two arrays are contiguous along different axes, those two go tile by tile.
  void plan_transposes(int64_t contiguous_axis, ThreadPool& pool) {
    rows_ = walk_.inner();
    columns_ = walk_.axes()[contiguous_axis];
    Shape shape, from_strides, to_strides;
    for (int64_t axis = 0; axis + 1 < std::ssize(walk_.axes()); ++axis) {
      if (axis == contiguous_axis) continue;
      shape.push_back(walk_.axes()[axis].size);
      from_strides.push_back(walk_.axes()[axis].from_stride);
      to_strides.push_back(walk_.axes()[axis].to_stride);
    }
    const int64_t work = walk_.size() * 4;
    walk_ = StridedWalk(shape, from_strides, to_strides);
    tasks_ = Tasks(
        pool, walk_.size() * ceil_div(rows_.size, kTile) * ceil_div(columns_.size, kTile), work);
    loops_ = &matrix_loops();
  }

  void transpose_tile(const float* from, float* to, int64_t tile) const {
    const int64_t down = ceil_div(rows_.size, kTile);
    const int64_t across = ceil_div(columns_.size, kTile);
    const int64_t row = tile % down * kTile;
    const int64_t column = tile / down % across * kTile;
    const int64_t matrix = tile / down / across;
    walk_.for_each_run(matrix, matrix + 1, [&](int64_t from_offset, int64_t to_offset, int64_t) {
      loops_->transpose(from + from_offset + row * rows_.from_stride + column, rows_.from_stride,
                        to + to_offset + column * columns_.to_stride + row, columns_.to_stride,
                        std::min(kTile, rows_.size - row), std::min(kTile, columns_.size - column));
    });
  }

  StridedWalk walk_;  // Over the elements, or over the matrices to transpose.
  size_t width_;
  Tasks tasks_;
  const MatrixLoops* loops_ = nullptr;  // Set for transposes.
  StridedWalk::Axis rows_{}, columns_{};
};

Kernel prepare_copy(const Signature& signature, ThreadPool& pool) {
  return {[copy = StridedCopy(signature.inputs[0], signature.outputs[0].strides, pool)](
              Buffers buffers, std::byte*) { copy(buffers.in(0), buffers.out()); }};
}

Kernel prepare_pad(const Signature& signature, ThreadPool& pool) {
  const Layout& output = signature.outputs[0];
  const View view = ops::slice_view(signature, output);
  return {[copy = StridedCopy(signature.inputs[0], view.strides, pool),
           offset = view.offset * static_cast<int64_t>(size_of(output.dtype)),
           zeroing = Tasks(pool, output.byte_size(), output.size())](Buffers buffers, std::byte*) {
    zeroing.run(
        [&](Range bytes, int64_t) { std::memset(buffers.out() + bytes.begin, 0, bytes.size()); });
    copy(buffers.in(0), buffers.out() + offset);
  }};
}

Kernel prepare_concat(const Signature& signature, ThreadPool& pool) {
  std::vector<StridedCopy> copies;
  for (const Layout& part : signature.inputs)
    copies.emplace_back(part, signature.outputs[0].strides, pool);
  return {[copies = std::move(copies), offsets = ops::concat_offsets(signature),
           width = size_of(signature.outputs[0].dtype)](Buffers buffers, std::byte*) {
    for (size_t i = 0; i < copies.size(); ++i)
      copies[i](buffers.in(i), buffers.out() + offsets[i] * width);
  }};
}

const bool kAdded = add_kernels({
    {ONNXTRAIN_FOR_OP(kCopy), prepare_copy, true, kAllInputs},
    {ONNXTRAIN_FOR_OP(kPad), prepare_pad, true, kAllInputs},
    {ONNXTRAIN_FOR_OP(kConcat), prepare_concat, true, kAllInputs},
});

}  // namespace
}  // namespace onnxtrain::cpu
