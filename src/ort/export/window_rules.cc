#include <limits>

#include "onnx/weights.h"
#include "ops/conv.h"
#include "ops/pool.h"
#include "ort/export/rules.h"

// Convolutions and pooling. Their padding may depend on a dynamic size, so it is never an
// attribute.
namespace onnxtrain {
namespace {

using namespace ops;

Dims joined(Dims first, const Dims& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Writes one node's images, which are channels-first in ONNX.
class Images {
 public:
  Images(NodeWriter& out, const Node& node)
      : window(Window::from(node.attrs)), out_(out), dtype_(node.types[0].dtype) {
    for (int axis = 0; axis < window.rank(); ++axis) {
      span.push_back((window.output[axis] - 1) * window.strides[axis] +
                     (window.kernel[axis] - 1) * window.dilations[axis] + 1);
    }
  }

  std::string to_onnx(const std::string& x) const {
    return out_.transpose(x, inverse_order(to_channels_last()));
  }
  std::string from_onnx(const std::string& x) const {
    return out_.transpose(x, to_channels_last());
  }
  std::string weights(const std::string& w) const {
    return out_.transpose(w, inverse_order(kernel_order(window.rank() + 2)));
  }

  // From the input to exactly what the windows cover. `leading` is the batch and the channels.
  std::string cover(const std::string& x, const Dims& leading, DType dtype, double fill) const {
    Dims starts(2);
    for (const Dim before : window.padding) starts.push_back(before * -1);
    return write_region(out_, x, {dtype, joined(leading, window.input)}, starts,
                        joined(leading, span), fill);
  }

  std::string convolve(const std::string& x, const Dims& leading, Names rest) const {
    rest.insert(rest.begin(), cover(x, leading, dtype_, 0));
    return out_.add("Conv", rest, steps());
  }

  // The transpose of `convolve`, whose `leading` it takes.
  std::string spread(const std::string& y, const Dims& leading, const std::string& w) const {
    return write_region(out_, out_.add("ConvTranspose", {y, w}, steps()),
                        {dtype_, joined(leading, span)}, joined(Dims(2), window.padding),
                        joined(leading, window.input));
  }

  const Window window;
  Dims span;

 private:
  Shape to_channels_last() const {
    Shape order = axis_range(1, window.rank() + 2);
    order[0] = 0;
    order.push_back(1);
    return order;
  }

  Attributes steps() const {
    return {{"strides", window.strides}, {"dilations", window.dilations}, {"group", window.groups}};
  }

  NodeWriter& out_;
  DType dtype_;
};

Dims leading_of(Value image) { return {image.dim(0), image.dim(-1)}; }

Names write_conv(NodeWriter& out, const Node& node, const Names& inputs) {
  const Images images(out, node);
  Names rest(inputs.begin() + 1, inputs.end());
  rest[0] = images.weights(rest[0]);
  return {images.from_onnx(
      images.convolve(images.to_onnx(inputs[0]), leading_of(node.inputs[0]), rest))};
}

Names write_conv_input_grad(NodeWriter& out, const Node& node, const Names& inputs) {
  const Images images(out, node);
  const Names operands{images.to_onnx(inputs[0]), images.weights(inputs[1])};
  return {images.from_onnx(images.spread(operands[0], leading_of(node.output()), operands[1]))};
}

// A convolution of the input with the output's gradient, in which the batch and the channels trade
// places, and so do the strides and the dilations.
Names write_conv_weight_grad(NodeWriter& out, const Node& node, const Names& inputs) {
  const Images images(out, node);
  const Window& window = images.window;
  const Dim batch = node.inputs[0].dim(0);
  const Dim channels = node.output().dim(-2);
  const auto traded = [&](const std::string& x, int64_t axis) {
    Shape order = axis_range(0, window.rank() + axis + 1);
    std::swap(order[0], order[axis]);
    return out.transpose(x, order);
  };
  std::string x =
      images.cover(images.to_onnx(inputs[0]), leading_of(node.inputs[0]), node.types[0].dtype, 0);
  if (window.groups > 1) {
    x = traded(out.reshape(x, joined({batch, window.groups, channels}, images.span)), 2);
    x = out.reshape(x, joined({channels, batch * window.groups}, images.span));
  } else {
    x = traded(x, 1);
  }
  const std::string sums = out.add(
      "Conv", {x, traded(images.to_onnx(inputs[1]), 1)},
      {{"strides", window.dilations}, {"dilations", window.strides}, {"group", window.groups}});
  return {out.transpose(traded(sums, 1), kernel_order(window.rank() + 2))};
}

// Each channel is an image of its own under a kernel of ones.
Names write_sum_pooling(NodeWriter& out, const Node& node, const Names& inputs) {
  const Images images(out, node);
  const Window& window = images.window;
  const bool pools = node.op == &kSumPool;
  const Dims leading = leading_of(node.inputs[0]);
  const Dims planes{product(leading), 1};
  const std::string ones = out.add("Expand", {out.scalar(1, node.types[0].dtype),
                                              out.sizes(joined({1, 1}, to_dims(window.kernel)))});
  const std::string x =
      out.reshape(images.to_onnx(inputs[0]), joined(planes, pools ? window.input : window.output));
  const std::string y = pools ? images.convolve(x, planes, {ones}) : images.spread(x, planes, ones);
  return {images.from_onnx(out.reshape(y, joined(leading, pools ? window.output : window.input)))};
}

Names write_max_pool(NodeWriter& out, const Node& node, const Names& inputs) {
  const Images images(out, node);
  const Window& window = images.window;
  const std::string x = images.cover(images.to_onnx(inputs[0]), leading_of(node.inputs[0]),
                                     node.types[0].dtype, -std::numeric_limits<double>::infinity());
  const Names pooled{out.fresh("MaxPool"), out.fresh("MaxPool")};
  out.add_as(pooled, "MaxPool", {x},
             {{"kernel_shape", window.kernel},
              {"strides", window.strides},
              {"dilations", window.dilations}});
  // ONNX counts through the whole padded batch. This image tells each padded pixel's own number.
  const std::string numbers =
      images.cover(out.reshape(out.range(0, product(window.input)), joined({1, 1}, window.input)),
                   {1, 1}, DType::kInt64, 0);
  const Dim area = product(images.span);
  const std::string pixels = out.add(
      "Gather", {out.reshape(numbers, {area}), out.add("Mod", {pooled[1], out.size(area)})});
  return {images.from_onnx(pooled[0]), images.from_onnx(out.cast(pixels, DType::kInt32))};
}

Names write_max_unpool(NodeWriter& out, const Node& node, const Names& inputs) {
  const Images images(out, node);
  const Dims leading = leading_of(node.inputs[0]);
  const auto planes = [&](const std::string& y) {
    return out.reshape(images.to_onnx(y), {product(leading), product(images.window.output)});
  };
  const Names operands{
      out.zeros({product(leading), product(images.window.input)}, node.types[0].dtype),
      planes(inputs[1]), planes(inputs[0])};
  const std::string x = out.add("ScatterElements", operands, {{"axis", 1}, {"reduction", "add"}});
  return {images.from_onnx(out.reshape(x, joined(leading, images.window.input)))};
}

}  // namespace

ExportRules window_rules() {
  return {{&kConv, write_conv},
          {&kConvInputGrad, write_conv_input_grad},
          {&kConvWeightGrad, write_conv_weight_grad},
          {&kSumPool, write_sum_pooling},
          {&kSumUnpool, write_sum_pooling},
          {&kMaxPool, write_max_pool},
          {&kMaxUnpool, write_max_unpool}};
}

}  // namespace onnxtrain
