#include "ops/pool.h"

#include "cpu/depthwise.h"
#include "cpu/kernels.h"
#include "cpu/simd/simd.h"
#include "cpu/tasks.h"

namespace onnxtrain::cpu {
namespace {

using ops::WindowSizes;

struct Pooling {
  WindowSizes window;
  int64_t images, channels, taps;
  int64_t input_pixels, output_pixels;  // In each image.

  explicit Pooling(const Signature& signature)
      : window(signature),
        images(signature.inputs[0].shape[0]),
        channels(signature.inputs[0].shape.back()),
        taps(WindowSizes::volume(window.kernel)),
        input_pixels(WindowSizes::volume(window.input)),
        output_pixels(WindowSizes::volume(window.output)) {}

  int64_t work() const { return images * output_pixels * channels * taps; }
  Tasks by_output_pixel(ThreadPool& pool) const { return {pool, images * output_pixels, work()}; }
  // Windows overlap, so the transpose gives each task whole images.
  Tasks by_image(ThreadPool& pool) const { return {pool, images, work()}; }
  int64_t image_start(int64_t image) const { return image * input_pixels * channels; }
};

Kernel prepare_max_pool(const Signature& signature, ThreadPool& pool) {
  const Pooling p(signature);
  const Tasks tasks = p.by_output_pixel(pool);
  return {[=, max_of_pixels = row_loops().max_of_pixels](Buffers buffers, std::byte* scratch) {
            tasks.run([&](Range outputs, int64_t task) {
              int32_t* pixels = reinterpret_cast<int32_t*>(scratch) + task * padded_floats(p.taps);
              for (int64_t to = outputs.begin; to < outputs.end; ++to) {
                int64_t count = 0;
                p.window.for_each_tap(to % p.output_pixels, [&](int64_t, int64_t from) {
                  pixels[count++] = static_cast<int32_t>(from);
                });
                max_of_pixels(buffers.in<float>(0) + p.image_start(to / p.output_pixels), pixels,
                              count, p.channels, buffers.out<float>(0) + to * p.channels,
                              buffers.out<int32_t>(1) + to * p.channels);
              }
            });
          },
          float_bytes(tasks.count() * padded_floats(p.taps))};
}

Kernel prepare_max_unpool(const Signature& signature, ThreadPool& pool) {
  const Pooling p(signature);
  return {[p, tasks = p.by_image(pool)](Buffers buffers, std::byte*) {
    tasks.run([&](Range images, int64_t) {
      for (int64_t image = images.begin; image < images.end; ++image) {
        float* x = buffers.out<float>() + p.image_start(image);
        std::fill_n(x, p.image_start(1), 0.0F);
        for (int64_t to = image * p.output_pixels; to < (image + 1) * p.output_pixels; ++to) {
          const float* y = buffers.in<float>(0) + to * p.channels;
          const int32_t* winners = buffers.in<int32_t>(1) + to * p.channels;
          for (int64_t c = 0; c < p.channels; ++c) x[winners[c] * p.channels + c] += y[c];
        }
      }
    });
  }};
}

template <bool kTransposed>
Kernel prepare_sums(const Signature& signature, ThreadPool& pool) {
  return run_alone(depthwise_stage(signature, kTransposed), pool);
}

const bool kAdded = add_kernels({
    {ONNXTRAIN_FOR_OP(kMaxPool), prepare_max_pool},
    {ONNXTRAIN_FOR_OP(kMaxUnpool), prepare_max_unpool},
    {ONNXTRAIN_FOR_OP(kSumPool), prepare_sums<false>},
    {ONNXTRAIN_FOR_OP(kSumUnpool), prepare_sums<true>},
});

}  // namespace
}  // namespace onnxtrain::cpu
