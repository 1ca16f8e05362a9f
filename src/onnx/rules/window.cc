#include "base/error.h"
#include "onnx/node.h"
#include "onnx/weights.h"
#include "ops/checks.h"
#include "ops/conv.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/pool.h"

// ONNX's convolutions and pooling. Each is wrapped in transposes to and from channels-last, and
// those of neighbouring layers cancel.
namespace onnxtrain {
namespace {

using namespace ops;

Shape axis_list(const OnnxNode& node, const char* attribute, int64_t count, int64_t least) {
  constexpr int64_t kMost = 1 << 20;
  Shape list = node.ints(attribute, Shape(count, least));
  if (std::ssize(list) != count ||
      std::ranges::any_of(list, [&](int64_t n) { return n < least || n > kMost; })) {
    fail("{} is {}, but must be {} numbers from {} to {}", attribute, to_string(list), count, least,
         kMost);
  }
  return list;
}

struct PaddedWindow {
  Window window;
  Dims padding_after;
};

// The window that a node's attributes describe over the channels-first `x`.
PaddedWindow window_over(const OnnxNode& node, Value x, const Shape& kernel) {
  const int64_t rank = std::ssize(kernel);
  if (rank < 1 || rank > kMostWindowAxes || x.rank() != rank + 2 || std::ranges::min(kernel) < 1) {
    fail("a kernel of {} cannot slide over {}", to_string(kernel), to_string(x.shape()));
  }
  PaddedWindow result{{.kernel = kernel,
                       .strides = axis_list(node, "strides", rank, 1),
                       .dilations = axis_list(node, "dilations", rank, 1),
                       .input = Dims(x.shape().begin() + 2, x.shape().end()),
                       .groups = node.integer("group", 1)}};
  Window& window = result.window;
  const Shape pads = axis_list(node, "pads", 2 * rank, 0);
  const std::string automatic = node.string("auto_pad", "NOTSET");
  for (int64_t axis = 0; axis < rank; ++axis) {
    const Dim input = window.input[axis];
    const int64_t stride = window.strides[axis];
    const int64_t reach = (kernel[axis] - 1) * window.dilations[axis] + 1;
    Dim before = pads[axis];
    Dim after = pads[rank + axis];
    if (automatic.starts_with("SAME")) {
      const Dim total = max((ceil_div(input, stride) - 1) * stride + reach - input, 0);
      before = floor_div(total + (automatic == "SAME_LOWER" ? 1 : 0), 2);
      after = total - before;
    }
    const Dim travel = input + before + after - reach;
    const bool rounds_up = node.flag("ceil_mode") && automatic == "NOTSET";
    Dim output = (rounds_up ? ceil_div(travel, stride) : floor_div(travel, stride)) + 1;
    // A window may overhang the end, but may not start in the padding.
    if (rounds_up && !holds_less((output - 1) * stride, input + before)) output = output - 1;
    if (holds_less(output, 1)) {
      fail("its input {} is smaller than its kernel {}. Give the model larger inputs",
           to_string(x.shape()), to_string(kernel));
    }
    window.padding.push_back(before);
    window.output.push_back(output);
    result.padding_after.push_back(after);
  }
  return result;
}

Results lower_conv(const OnnxNode& node) {
  const Value weights = node.input(1);
  require_rank(weights, 3, "weights");
  const Window window = window_over(node, node.input(0),
                                    pin(Dims(weights.shape().begin() + 2, weights.shape().end())))
                            .window;
  return {channels_first(conv(channels_last(node.input(0)),
                              transpose(weights, kernel_order(weights.rank())),
                              node.optional_input(2), window))};
}

Results lower_max_pool(const OnnxNode& node) {
  const Value x = node.input(0);
  const Window window = window_over(node, x, node.ints("kernel_shape")).window;
  return {channels_first(max_pool(channels_last(x), window)[0])};
}

// How many elements each window averages, as an image of one channel.
Value window_counts(const OnnxNode& node, const PaddedWindow& padded) {
  const Value one = scalar_like(node.input(0), 1);
  Window window = padded.window;
  for (int axis = 0; node.flag("count_include_pad") && axis < window.rank(); ++axis) {
    window.input[axis] =
        window.input[axis] + std::exchange(window.padding[axis], 0) + padded.padding_after[axis];
  }
  return sum_pool(broadcast(one, window.input_shape(1, 1)), window);
}

Results lower_average_pool(const OnnxNode& node) {
  const Value x = node.input(0);
  const PaddedWindow padded = window_over(node, x, node.ints("kernel_shape"));
  return {channels_first(sum_pool(channels_last(x), padded.window) / window_counts(node, padded))};
}

const bool kAdded = add_lowerings({
    {"AveragePool", lower_average_pool},
    {"Conv", lower_conv},
    {"MaxPool", lower_max_pool},
});

}  // namespace
}  // namespace onnxtrain
