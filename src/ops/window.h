#pragma once

#include <array>

#include "ir/op.h"

// The sliding window of convolution and pooling. Images are channels-last: [batch, ..., channels].
namespace onnxtrain::ops {

constexpr int kMostWindowAxes = 3;

// ONNX's images are channels-first. These transposes cancel between neighbouring layers.
Value channels_last(Value x);
Value channels_first(Value x);

// [batch, pixels, channels]
Value merge_spatial_axes(Value x);

// Along each spatial axis, tap t of output o reads input o * stride + t * dilation - padding.
// Places outside the input are skipped.
struct Window {
  Shape kernel, strides, dilations;
  Dims padding;  // Before the first element.
  Dims input, output;
  int64_t groups = 1;

  int rank() const { return static_cast<int>(kernel.size()); }
  Dims input_shape(Dim batch, Dim channels) const;
  Dims output_shape(Dim batch, Dim channels) const;

  Attrs to_attrs() const;
  static Window from(const Attrs& attrs);
  static Window sample(Sampler& sampler);
};

// A Window in numbers, with leading axes of size one added to make three.
struct WindowSizes {
  using Triple = std::array<int64_t, kMostWindowAxes>;

  Triple kernel{}, strides{}, dilations{}, padding{}, input{}, output{};
  int64_t groups = 1;

  explicit WindowSizes(const Signature& signature);

  static int64_t volume(const Triple& sizes) { return sizes[0] * sizes[1] * sizes[2]; }
  static Triple unravel(int64_t position, const Triple& sizes) {
    return {position / sizes[2] / sizes[1], position / sizes[2] % sizes[1], position % sizes[2]};
  }

  // Calls visit(tap, input pixel) for the taps of one output pixel that lie inside the image.
  template <class Visit>
  void for_each_tap(int64_t output_pixel, const Visit& visit) const {
    const Triple place = unravel(output_pixel, output);
    const auto source = [&](int axis, int64_t tap) {
      const int64_t at = place[axis] * strides[axis] + tap * dilations[axis] - padding[axis];
      return at < input[axis] ? at : -1;
    };
    for (int64_t i = 0; i < kernel[0]; ++i) {
      for (int64_t j = 0; j < kernel[1]; ++j) {
        if (source(0, i) < 0 || source(1, j) < 0) continue;
        const int64_t line = (source(0, i) * input[1] + source(1, j)) * input[2];
        for (int64_t k = 0; k < kernel[2]; ++k) {
          if (source(2, k) >= 0) visit((i * kernel[1] + j) * kernel[2] + k, line + source(2, k));
        }
      }
    }
  }

  // Calls visit(tap, input pixel, output pixel), with pixels counted across a batch of images.
  template <class Visit>
  void for_each_connection(int64_t images, const Visit& visit) const {
    for (int64_t to = 0; to < images * volume(output); ++to) {
      const int64_t image_start = to / volume(output) * volume(input);
      for_each_tap(to % volume(output),
                   [&](int64_t tap, int64_t from) { visit(tap, image_start + from, to); });
    }
  }
};

}  // namespace onnxtrain::ops
