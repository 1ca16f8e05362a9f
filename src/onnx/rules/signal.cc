#include <cmath>
#include <numbers>

#include "base/error.h"
#include "onnx/narrow_types.h"
#include "onnx/node.h"
#include "onnx/tensors.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/matmul.h"
#include "ops/movement.h"

// ONNX's signal processing. Fourier transforms are matrix products, split into two shorter ones
// where the length is long and has a factor.
namespace onnxtrain {
namespace {

using namespace ops;

constexpr double kTurn = 2 * std::numbers::pi;
constexpr int64_t kLongestDirect = 128;
// The tables for a prime length grow with its square.
constexpr int64_t kLongestPrime = 8192;

struct Complex {
  Value real;
  Value imaginary;  // Absent where it is zero.

  Complex each(const auto& function) const {
    return {function(real), imaginary ? function(imaginary) : Value()};
  }
};

Complex multiply(const Complex& a, const Complex& b, Value (*product)(Value, Value)) {
  if (!a.imaginary) return {product(a.real, b.real), product(a.real, b.imaginary)};
  return {product(a.real, b.real) - product(a.imaginary, b.imaginary),
          product(a.real, b.imaginary) + product(a.imaginary, b.real)};
}

// exp(direction * 2 pi i * row * column / period)
Complex roots(Value like, int64_t rows, int64_t columns, int64_t period, int direction) {
  std::vector<double> real(rows * columns);
  std::vector<double> imaginary(real.size());
  for (int64_t i = 0; i < rows * columns; ++i) {
    const double angle = direction * kTurn *
                         static_cast<double>(i / columns * (i % columns) % period) /
                         static_cast<double>(period);
    real[i] = std::cos(angle);
    imaginary[i] = std::sin(angle);
  }
  const auto table = [&](const std::vector<double>& values) {
    return constant(like.graph(), Tensor({rows, columns}, values).to(like.dtype()));
  };
  return {table(real), table(imaginary)};
}

// The unscaled transform of each row of a matrix.
Complex transform_rows(const Complex& x, int direction) {
  const int64_t length = x.real.dim(1).pin();
  int64_t factor = length <= kLongestDirect ? 1 : std::llround(std::sqrt(length));
  while (length % factor != 0) --factor;
  if (factor == 1) {
    if (length > kLongestPrime)
      fail("a prime length of {} is over the limit of {}. Pad the signal", length, kLongestPrime);
    return multiply(x, roots(x.real, length, length, length, direction), matmul);
  }
  const int64_t other = length / factor;
  const Dim rows = x.real.dim(0);
  // Sees each row as a matrix of this width, and makes a row of each of its columns.
  const auto columns_of = [&](int64_t width) {
    return [=](Value part) {
      return flatten(swap_last_axes(reshape(part, {rows, length / width, width})), 2);
    };
  };
  const Complex first = transform_rows(x.each(columns_of(other)), direction).each([&](Value part) {
    return reshape(part, {rows, other, factor});
  });
  const Complex turned = multiply(first, roots(x.real, other, factor, length, direction),
                                  [](Value a, Value b) { return a * b; });
  return transform_rows(turned.each(columns_of(factor)), direction).each([&](Value part) {
    return reshape(columns_of(other)(part), {rows, length});
  });
}

Complex transform_last_axis(const Complex& x, int direction) {
  if (holds_less(x.real.dim(-1), 1)) fail("the signal is empty");
  return transform_rows(x.each([](Value part) { return flatten(part, -1); }), direction)
      .each([&](Value part) { return reshape(part, x.real.shape()); });
}

// ONNX keeps the parts along a last axis of size one or two.
Complex split_parts(Value x) {
  require_rank(x, 2, "a signal");
  const auto part = [&](int which) { return squeeze(slice_axis(x, -1, which, 1), {-1}); };
  return {part(0), holds_equal(x.dim(-1), 1) ? Value() : part(1)};
}

Value join_parts(const Complex& x) {
  return concat({unsqueeze(x.real, -1), unsqueeze(x.imaginary, -1)}, -1);
}

// Cuts the last axis, or pads it with zeros.
Complex with_length(const Complex& x, Dim length) {
  return x.each([&](Value part) {
    if (!holds_less(part.dim(-1), length)) return slice_axis(part, -1, 0, length);
    Dims shape = part.shape();
    shape.back() = length;
    return pad(part, Dims(part.rank()), shape, Shape(part.rank(), 1));
  });
}

Dim one_size(const OnnxNode& node, int index) {
  return require_sizes(reshape(node.input(index), {}))[0];
}

// Each bin but the first and the middle stands for its mirror image too.
Value real_inverse(const Complex& half, Dim length) {
  const Value bins = iota(half.real.graph(), length);
  const Value from_middle = bins * 2 - size_like(bins, length);
  const Value copies =
      where(logical_or(equal(bins, 0), equal(from_middle, 0)), scalar_like(half.real, 1),
            where(less(from_middle, 0), scalar_like(half.real, 2), 0));
  return transform_last_axis(
             with_length(half, length).each([&](Value part) { return part * copies; }), 1)
      .real;
}

Results lower_dft(const OnnxNode& node) {
  const int64_t stated = node.has_input(2) ? one_size(node, 2).pin()
                                           : node.integer("axis", node.opset() < 20 ? 1 : -2);
  const int64_t axis = checked_axis(stated, node.input(0).rank());
  const Complex x =
      split_parts(node.input(0)).each([&](Value part) { return move_axis(part, axis, -1); });
  const bool inverse = node.flag("inverse");
  const bool one_sided = node.flag("onesided");
  const Dim length = node.has_input(1)      ? one_size(node, 1)
                     : inverse && one_sided ? x.real.dim(-1) * 2 - 2
                                            : x.real.dim(-1);
  const auto finish = [&](Value part) {
    return move_axis(inverse ? part / size_like(part, length) : part, -1, axis);
  };
  if (inverse && one_sided) return {unsqueeze(finish(real_inverse(x, length)), -1)};
  const Complex y = transform_last_axis(with_length(x, length), inverse ? 1 : -1);
  return {join_parts(with_length(y, one_sided ? floor_div(length, 2) + 1 : length).each(finish))};
}

Results lower_stft(const OnnxNode& node) {
  const Complex signal =
      split_parts(node.input(0).rank() == 2 ? unsqueeze(node.input(0), -1) : node.input(0));
  const Dim step = one_size(node, 1);
  const Value window = node.optional_input(2);
  const Dim length = node.has_input(3) ? one_size(node, 3)
                     : window          ? window.size()
                                       : signal.real.dim(-1);
  if (holds_less(step, 1) || holds_less(signal.real.dim(-1), length)) {
    fail("frames of {} every {} do not fit a signal of {}", length.hint(), step.hint(),
         signal.real.dim(-1).hint());
  }
  const Value starts = iota(node.graph(), floor_div(signal.real.dim(-1) - length, step) + 1);
  const Value places = unsqueeze(starts * size_like(starts, step), 1) + iota(node.graph(), length);
  const Complex frames = signal.each([&](Value part) {
    return window ? gather(part, places, -1) * window : gather(part, places, -1);
  });
  return {join_parts(with_length(transform_last_axis(frames, -1),
                                 node.flag("onesided", true) ? floor_div(length, 2) + 1 : length))};
}

Results as_output(const OnnxNode& node, Value values) {
  return {convert(values, node.integer("output_datatype", onnx_number(DType::kFloat32)))};
}

// The sum of coefficients[k] * cos(k * angle), with the angle making one turn over the window.
Results cosine_window(const OnnxNode& node, const std::array<double, 3>& coefficients) {
  const Dim size = one_size(node, 0);
  const Value places = cast(iota(node.graph(), size), DType::kFloat64);
  const Value angles =
      places * kTurn / size_like(places, node.flag("periodic", true) ? size : size - 1);
  return as_output(
      node, coefficients[0] + cos(angles) * coefficients[1] + cos(angles * 2) * coefficients[2]);
}

Results lower_hamming(const OnnxNode& node) {
  constexpr int kFirstOpsetWithCoefficients = 29;
  const double alpha =
      node.real("alpha", node.opset() < kFirstOpsetWithCoefficients ? 25.0 / 46 : 0.54);
  return cosine_window(node, {alpha, -node.real("beta", node.has("alpha") ? 0.46 : 1 - alpha), 0});
}

// Triangles whose corners are evenly spaced in mels, and rounded down to bins.
Results lower_mel_weights(const OnnxNode& node) {
  const auto setting = [&](int index) {
    return cast(reshape(node.input(index), {}), DType::kFloat64);
  };
  const auto mels = [](Value hertz) { return log1p(hertz / 700); };
  const Dim bands = one_size(node, 0);
  const Value low = mels(setting(3));
  const Value spacing = (mels(setting(4)) - low) / size_like(low, bands + 2);
  const Value hertz =
      expm1(cast(iota(node.graph(), bands + 2), DType::kFloat64) * spacing + low) * 700;
  const Value corners = floor((setting(1) + 1) * hertz / setting(2));
  const Value left = slice_axis(corners, 0, 0, bands);
  const Value peak = slice_axis(corners, 0, 1, bands);
  const Value right = slice_axis(corners, 0, 2, bands);
  const Value bins =
      unsqueeze(cast(iota(node.graph(), floor_div(one_size(node, 1), 2) + 1), DType::kFloat64), 1);
  const Value slope = where(less(bins, peak), (bins - left) / maximum(peak - left, 1),
                            (right - bins) / maximum(right - peak, 1));
  return as_output(node, stop_gradient(where(equal(bins, peak), 1, relu(slope))));
}

const bool kAdded = add_lowerings({
    {"BlackmanWindow",
     [](const OnnxNode& node) { return cosine_window(node, {0.42, -0.5, 0.08}); }},
    {"DFT", lower_dft},
    {"HammingWindow", lower_hamming},
    {"HannWindow", [](const OnnxNode& node) { return cosine_window(node, {0.5, -0.5, 0}); }},
    {"MelWeightMatrix", lower_mel_weights},
    {"STFT", lower_stft},
});

}  // namespace
}  // namespace onnxtrain
