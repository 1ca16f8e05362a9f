#include "ops/window.h"

#include "base/error.h"
#include "ops/movement.h"

namespace onnxtrain::ops {
namespace {

template <class T>
std::vector<T> joined(std::initializer_list<std::vector<T>> parts) {
  std::vector<T> all;
  for (const std::vector<T>& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

// One of the three runs of equal length that `joined` made.
template <class T>
std::vector<T> third(const std::vector<T>& all, int64_t which) {
  const int64_t rank = std::ssize(all) / 3;
  return {all.begin() + which * rank, all.begin() + (which + 1) * rank};
}

WindowSizes::Triple triple(const Shape& all, int64_t which, int64_t fill) {
  WindowSizes::Triple result{fill, fill, fill};
  std::ranges::copy_backward(third(all, which), result.end());
  return result;
}

}  // namespace

Value channels_last(Value x) { return move_axis(x, 1, -1); }

Value channels_first(Value x) { return move_axis(x, -1, 1); }

Value merge_spatial_axes(Value x) {
  const std::span<const Dim> shape = x.shape();
  return reshape(x, {x.dim(0), product(shape.subspan(1, shape.size() - 2)), x.dim(-1)});
}

Dims Window::input_shape(Dim batch, Dim channels) const {
  return joined<Dim>({{batch}, input, {channels}});
}

Dims Window::output_shape(Dim batch, Dim channels) const {
  return joined<Dim>({{batch}, output, {channels}});
}

Attrs Window::to_attrs() const {
  if (rank() > kMostWindowAxes) {
    fail("its kernel {} has more than the {} axes that are supported", to_string(kernel),
         kMostWindowAxes);
  }
  return {.ints = joined<int64_t>({kernel, strides, dilations, {groups}}),
          .dims = joined<Dim>({padding, input, output})};
}

Window Window::from(const Attrs& attrs) {
  return {third(attrs.ints, 0), third(attrs.ints, 1), third(attrs.ints, 2), third(attrs.dims, 0),
          third(attrs.dims, 1), third(attrs.dims, 2), attrs.ints.back()};
}

Window Window::sample(Sampler& sampler) {
  Window window;
  const int64_t rank = sampler.pick(0, 1) == 0 ? 2 : sampler.pick(1, kMostWindowAxes);
  for (int64_t axis = 0; axis < rank; ++axis) {
    const int64_t kernel = window.kernel.emplace_back(sampler.pick(1, 3));
    const int64_t stride = window.strides.emplace_back(sampler.pick(1, 3));
    const int64_t reach = (kernel - 1) * window.dilations.emplace_back(sampler.pick(2, 4) / 2) + 1;
    const int64_t padding = sampler.pick(0, kernel / 2);
    const int64_t input = reach + sampler.size() % (rank == kMostWindowAxes ? 4 : 12);
    window.padding.emplace_back(padding);
    window.input.emplace_back(input);
    window.output.emplace_back((input + padding + sampler.pick(0, kernel / 2) - reach) / stride +
                               1);
  }
  return window;
}

WindowSizes::WindowSizes(const Signature& signature)
    : kernel(triple(signature.attrs().ints, 0, 1)),
      strides(triple(signature.attrs().ints, 1, 1)),
      dilations(triple(signature.attrs().ints, 2, 1)),
      padding(triple(signature.dims, 0, 0)),
      input(triple(signature.dims, 1, 1)),
      output(triple(signature.dims, 2, 1)),
      groups(signature.attrs().ints.back()) {}

}  // namespace onnxtrain::ops
