#include "ops/pool.h"

#include <algorithm>
#include <limits>

#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"

namespace onnxtrain::ops {
namespace {

Type pooled_type(Value x, const Attrs& attrs) {
  require_float(x);
  return {x.dtype(), Window::from(attrs).output_shape(x.dim(0), x.dim(-1))};
}

Types infer_unpooled(const Values& inputs, const Attrs& attrs) {
  const Value y = inputs[0];
  return {{y.dtype(), Window::from(attrs).input_shape(y.dim(0), y.dim(-1))}};
}

// Calls visit(offset in x, offset in y) for each element of each window.
template <class Visit>
void for_each_element(const Signature& signature, const Visit& visit) {
  const Shape& shape = signature.inputs[0].shape;
  const int64_t channels = shape.back();
  WindowSizes(signature).for_each_connection(shape[0], [&](int64_t, int64_t from, int64_t to) {
    for (int64_t c = 0; c < channels; ++c) visit(from * channels + c, to * channels + c);
  });
}

void evaluate_max_pool(const Signature& signature, Buffers buffers) {
  const int64_t channels = signature.inputs[0].shape.back();
  const int64_t image = WindowSizes::volume(WindowSizes(signature).input);
  visit_float(signature.outputs[0].dtype, [&]<class T>(T) {
    std::fill_n(buffers.out<T>(), signature.outputs[0].size(), -std::numeric_limits<T>::infinity());
    std::fill_n(buffers.out<int32_t>(1), signature.outputs[0].size(), -1);
    for_each_element(signature, [&](int64_t from, int64_t to) {
      const T x = buffers.in<T>(0)[from];
      if (x > buffers.out<T>()[to] || x != x || buffers.out<int32_t>(1)[to] < 0) {
        buffers.out<T>()[to] = x;
        buffers.out<int32_t>(1)[to] = static_cast<int32_t>(from / channels % image);
      }
    });
  });
  // A window may lie wholly in the padding.
  std::ranges::replace(std::span(buffers.out<int32_t>(1), signature.outputs[1].size()), -1, 0);
}

void evaluate_max_unpool(const Signature& signature, Buffers buffers) {
  const Layout& y = signature.inputs[0];
  const Layout& x = signature.outputs[0];
  const int64_t channels = y.shape.back();
  visit_float(y.dtype, [&]<class T>(T) {
    std::fill_n(buffers.out<T>(), x.size(), T{0});
    for (int64_t i = 0, count = y.size(); i < count; ++i) {
      const int64_t image = i / y.strides[0] * x.strides[0];
      buffers.out<T>()[image + buffers.in<int32_t>(1)[i] * channels + i % channels] +=
          buffers.in<T>(0)[i];
    }
  });
}

template <bool kTransposed>
void evaluate_sum(const Signature& signature, Buffers buffers) {
  visit_float(signature.outputs[0].dtype, [&]<class T>(T) {
    std::fill_n(buffers.out<T>(), signature.outputs[0].size(), T{0});
    for_each_element(signature, [&](int64_t x, int64_t y) {
      buffers.out<T>()[kTransposed ? x : y] += buffers.in<T>(0)[kTransposed ? y : x];
    });
  });
}

Value sample_image(Sampler& sampler, const Window& window) {
  return sampler.floats(hints(window.input_shape(sampler.pick(1, 3), sampler.size())));
}

}  // namespace

const Op& kMaxPool = define({
    .name = "max_pool",
    .infer = [](const Values& inputs, const Attrs& attrs) -> Types {
      const Type type = pooled_type(inputs[0], attrs);
      return {type, {DType::kInt32, type.shape}};
    },
    .gradient =
        [](const Backward& backward) {
          return backward.node.graph->apply(kMaxUnpool, {backward.gradient(), backward.output(1)},
                                            backward.attrs());
        },
    .evaluate = evaluate_max_pool,
    .example =
        [](Sampler& s) {
          const Window window = Window::sample(s);
          return max_pool(sample_image(s, window), window);
        },
});

const Op& kMaxUnpool = define({
    .name = "max_unpool",
    .infer = infer_unpooled,
    .gradient = [](const Backward& backward) -> Values {
      const Value pixels = merge_spatial_axes(cast(backward.input(1), DType::kInt64));
      return {reshape(gather_elements(merge_spatial_axes(backward.gradient()), pixels, 1),
                      backward.input(0).shape())};
    },
    .evaluate = evaluate_max_unpool,
    .example =
        [](Sampler& s) {
          const Window window = Window::sample(s);
          const Values pooled = max_pool(sample_image(s, window), window);
          return pooled[0].graph().apply(kMaxUnpool, pooled, window.to_attrs());
        },
});

const Op& kSumPool = define({
    .name = "sum_pool",
    .infer = [](const Values& inputs, const Attrs& attrs) -> Types {
      return {pooled_type(inputs[0], attrs)};
    },
    .gradient =
        [](const Backward& backward) {
          return backward.node.graph->apply(kSumUnpool, {backward.gradient()}, backward.attrs());
        },
    .evaluate = evaluate_sum<false>,
    .example = [](Sampler& s) -> Values {
      const Window window = Window::sample(s);
      return {sum_pool(sample_image(s, window), window)};
    },
});

const Op& kSumUnpool = define({
    .name = "sum_unpool",
    .infer = infer_unpooled,
    .gradient = [](const Backward& backward) -> Values {
      return {sum_pool(backward.gradient(), Window::from(backward.attrs()))};
    },
    .evaluate = evaluate_sum<true>,
    .example =
        [](Sampler& s) {
          const Window window = Window::sample(s);
          const Value y = s.floats(hints(window.output_shape(2, s.size())));
          return y.graph().apply(kSumUnpool, {y}, window.to_attrs());
        },
});

Values max_pool(Value x, const Window& window) {
  return x.graph().apply(kMaxPool, {x}, window.to_attrs());
}

Value sum_pool(Value x, const Window& window) {
  return x.graph().apply(kSumPool, {x}, window.to_attrs())[0];
}

}  // namespace onnxtrain::ops
