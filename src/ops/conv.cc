#include "ops/conv.h"

#include <algorithm>

#include "base/error.h"
#include "ops/checks.h"
#include "ops/movement.h"
#include "ops/reduce.h"

namespace onnxtrain::ops {
namespace {

Dims weight_shape(const Window& window, Dim inputs, Dim outputs) {
  const Dim group_inputs = floor_div(inputs, window.groups);
  if (!holds_equal(group_inputs * window.groups, inputs) ||
      !holds_equal(floor_div(outputs, window.groups) * window.groups, outputs)) {
    fail("{} groups do not divide {} input and {} output channels", window.groups, inputs.hint(),
         outputs.hint());
  }
  Dims shape = to_dims(window.kernel);
  shape.insert(shape.end(), {group_inputs, outputs});
  return shape;
}

// Calls visit(x, weight, y) with the three offsets of each product in the convolution.
template <class Visit>
void for_each_product(const Signature& signature, const Layout& x, const Layout& y,
                      const Visit& visit) {
  const WindowSizes window(signature);
  const int64_t inputs = x.shape.back() / window.groups;
  const int64_t outputs = y.shape.back();
  window.for_each_connection(x.shape[0], [&](int64_t tap, int64_t from, int64_t to) {
    for (int64_t out = 0; out < outputs; ++out) {
      const int64_t group = out / (outputs / window.groups);
      for (int64_t in = 0; in < inputs; ++in) {
        visit((from * window.groups + group) * inputs + in, (tap * inputs + in) * outputs + out,
              to * outputs + out);
      }
    }
  });
}

void evaluate_conv(const Signature& signature, Buffers buffers) {
  const Layout& output = signature.outputs[0];
  visit_float(output.dtype, [&]<class T>(T) {
    for (int64_t i = 0, count = output.size(); i < count; ++i) {
      buffers.out<T>()[i] =
          signature.inputs.size() > 2 ? buffers.in<T>(2)[i % output.shape.back()] : 0;
    }
    for_each_product(signature, signature.inputs[0], output, [&](int64_t x, int64_t w, int64_t y) {
      buffers.out<T>()[y] += buffers.in<T>(0)[x] * buffers.in<T>(1)[w];
    });
  });
}

void evaluate_input_grad(const Signature& signature, Buffers buffers) {
  const Layout& output = signature.outputs[0];
  visit_float(output.dtype, [&]<class T>(T) {
    std::fill_n(buffers.out<T>(), output.size(), T{0});
    for_each_product(signature, output, signature.inputs[0], [&](int64_t x, int64_t w, int64_t y) {
      buffers.out<T>()[x] += buffers.in<T>(0)[y] * buffers.in<T>(1)[w];
    });
  });
}

void evaluate_weight_grad(const Signature& signature, Buffers buffers) {
  visit_float(signature.outputs[0].dtype, [&]<class T>(T) {
    std::fill_n(buffers.out<T>(), signature.outputs[0].size(), T{0});
    for_each_product(signature, signature.inputs[0], signature.inputs[1],
                     [&](int64_t x, int64_t w, int64_t y) {
                       buffers.out<T>()[w] += buffers.in<T>(0)[x] * buffers.in<T>(1)[y];
                     });
  });
}

Value pad_lines(const Values& inputs, const Attrs& attrs, const Type& /*type*/) {
  const Value x = inputs[0];
  Window window = Window::from(attrs);
  if (!x.dim(-1).is_constant() || x.dim(-1).hint() > kFewChannels || window.groups > 1 ||
      window.rank() == 0 || window.dilations.back() > 1) {
    return {};
  }
  const Dim before = std::exchange(window.padding.back(), 0);
  if (!before.is_constant() || before.hint() <= 0) return {};
  window.input.back() =
      max(window.input.back() + before,
          (window.output.back() - 1) * window.strides.back() + window.kernel.back());
  Dims starts(x.rank());
  starts.end()[-2] = before;
  const Value padded = pad(x, starts, window.input_shape(x.dim(0), x.dim(-1)), Shape(x.rank(), 1));
  return conv(padded, inputs[1], inputs.size() > 2 ? inputs[2] : Value(), window);
}

double conv_flops(const Layout& weights, const Layout& y) {
  return product_flops(y.size() / std::max<int64_t>(y.shape.back(), 1), weights.size());
}

struct ConvSample {
  Window window;
  Shape x, weights, y;

  explicit ConvSample(Sampler& sampler) : window(Window::sample(sampler)) {
    const bool depthwise = sampler.pick(0, 4) == 0;
    window.groups = depthwise ? sampler.size() : sampler.pick(2, 4) / 2;
    const int64_t inputs = window.groups * (depthwise ? 1 : sampler.size());
    const int64_t outputs = window.groups * (depthwise ? 1 : sampler.size());
    const int64_t batch = sampler.pick(1, 2);
    x = hints(window.input_shape(batch, inputs));
    weights = hints(weight_shape(window, inputs, outputs));
    y = hints(window.output_shape(batch, outputs));
  }
};

}  // namespace

const Op& kConv = define({
    .name = "conv",
    .infer = [](const Values& inputs, const Attrs& attrs) -> Types {
      const Window window = Window::from(attrs);
      const Value x = inputs[0];
      const Value weights = inputs[1];
      require_float(x);
      if (!holds_equal(x.dim(-1), weights.dim(-2) * window.groups)) {
        fail(
            "its weights take {} channels, but its input has {}. Images are [batch, channels, "
            "height, width]",
            weights.dim(-2).hint() * window.groups, x.dim(-1).hint());
      }
      require_shape(weights, weight_shape(window, x.dim(-1), weights.dim(-1)), "weights");
      if (inputs.size() > 2) require_shape(inputs[2], {weights.dim(-1)}, "a bias");
      return {{common_dtype(inputs), window.output_shape(x.dim(0), weights.dim(-1))}};
    },
    .gradient =
        [](const Backward& backward) {
          const Window window = Window::from(backward.attrs());
          const Value g = backward.gradient();
          Values gradients(backward.wanted.size());
          if (gradients.size() > 2) gradients[2] = sum_to(g, {g.dim(-1)});
          gradients[1] = conv_weight_grad(backward.input(0), g, window);
          gradients[0] = conv_input_grad(g, backward.input(1), window);
          return gradients;
        },
    .evaluate = evaluate_conv,
    .simplify = pad_lines,
    .rounds_operands = true,
    .flops = [](const Signature& s) { return conv_flops(s.inputs[1], s.outputs[0]); },
    .example = [](Sampler& s) -> Values {
      const ConvSample sample(s);
      const Value bias = s.pick(0, 1) == 0 ? s.floats({sample.y.back()}) : Value();
      return {conv(s.floats(sample.x), s.floats(sample.weights), bias, sample.window)};
    },
});

const Op& kConvInputGrad = define({
    .name = "conv_input_grad",
    .infer = [](const Values& inputs, const Attrs& attrs) -> Types {
      const Window window = Window::from(attrs);
      const Value y = inputs[0];
      const Dim channels = inputs[1].dim(-2) * window.groups;
      require_float(y);
      if (!holds_equal(y.dim(-1), inputs[1].dim(-1))) {
        fail("its weights take {} channels, but its input has {}", inputs[1].dim(-1).hint(),
             y.dim(-1).hint());
      }
      require_shape(inputs[1], weight_shape(window, channels, y.dim(-1)), "weights");
      return {{common_dtype(inputs), window.input_shape(y.dim(0), channels)}};
    },
    .gradient = [](const Backward& backward) -> Values {
      const Window window = Window::from(backward.attrs());
      return {conv(backward.gradient(), backward.input(1), {}, window),
              conv_weight_grad(backward.gradient(), backward.input(0), window)};
    },
    .evaluate = evaluate_input_grad,
    .rounds_operands = true,
    .flops = [](const Signature& s) { return conv_flops(s.inputs[1], s.inputs[0]); },
    .example = [](Sampler& s) -> Values {
      const ConvSample sample(s);
      return {conv_input_grad(s.floats(sample.y), s.floats(sample.weights), sample.window)};
    },
});

const Op& kConvWeightGrad = define({
    .name = "conv_weight_grad",
    .infer = [](const Values& inputs, const Attrs& attrs) -> Types {
      return {{common_dtype(inputs),
               weight_shape(Window::from(attrs), inputs[0].dim(-1), inputs[1].dim(-1))}};
    },
    .gradient = [](const Backward& backward) -> Values {
      const Window window = Window::from(backward.attrs());
      return {conv_input_grad(backward.input(1), backward.gradient(), window),
              conv(backward.input(0), backward.gradient(), {}, window)};
    },
    .evaluate = evaluate_weight_grad,
    .rounds_operands = true,
    .flops = [](const Signature& s) { return conv_flops(s.outputs[0], s.inputs[1]); },
    .example = [](Sampler& s) -> Values {
      const ConvSample sample(s);
      return {conv_weight_grad(s.floats(sample.x), s.floats(sample.y), sample.window)};
    },
});

Value conv(Value x, Value weights, Value bias, const Window& window) {
  Values inputs{x, weights};
  if (bias) inputs.push_back(bias);
  return x.graph().apply(kConv, inputs, window.to_attrs())[0];
}

Value conv_input_grad(Value y, Value weights, const Window& window) {
  return y.graph().apply(kConvInputGrad, {y, weights}, window.to_attrs())[0];
}

Value conv_weight_grad(Value x, Value y, const Window& window) {
  return x.graph().apply(kConvWeightGrad, {x, y}, window.to_attrs())[0];
}

}  // namespace onnxtrain::ops
