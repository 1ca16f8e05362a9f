#include "onnx/rules/window.h"

#include "base/error.h"

namespace onnxtrain {
namespace {

using ops::Window;

Shape checked_list(Shape list, const char* name, int64_t count, int64_t least) {
  constexpr int64_t kMost = 1 << 20;
  if (std::ssize(list) != count ||
      std::ranges::any_of(list, [&](int64_t n) { return n < least || n > kMost; })) {
    fail("{} is {}, but must be {} numbers from {} to {}", name, to_string(list), count, least,
         kMost);
  }
  return list;
}

Shape axis_list(const OnnxNode& node, const char* attribute, int64_t count, int64_t least) {
  return checked_list(node.ints(attribute, Shape(count, least)), attribute, count, least);
}

// All but the sizes and the padding.
Window steps_of(const OnnxNode& node, const Dims& image, const Shape& kernel) {
  const int64_t rank = std::ssize(kernel);
  if (rank < 1 || std::ssize(image) != rank) {
    fail("a kernel of {} cannot slide over images of {}. Both need the same number of axes",
         to_string(kernel), to_string(image));
  }
  const int64_t groups = node.integer("group", 1);
  if (groups < 1) fail("group is {}, but must be at least 1", groups);
  return {.kernel = checked_list(kernel, "the kernel", rank, 1),
          .strides = axis_list(node, "strides", rank, 1),
          .dilations = axis_list(node, "dilations", rank, 1),
          .groups = groups};
}

std::string automatic_padding(const OnnxNode& node) {
  if (node.string("auto_pad", "").empty()) return "NOTSET";
  return node.choice("auto_pad", {"NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"});
}

int64_t reach_of(const Window& window, int axis) {
  return (window.kernel[axis] - 1) * window.dilations[axis] + 1;
}

// The share of `total` that goes before the image. Only SAME_UPPER puts an odd pixel after it.
Dim padding_before(Dim total, const std::string& automatic) {
  return floor_div(total + (automatic == "SAME_UPPER" ? 0 : 1), 2);
}

}  // namespace

Dims spatial_shape(Value channels_first) {
  const Dims& shape = channels_first.shape();
  if (shape.size() < 3) fail("needs a batch, channels and more axes, but got {}", to_string(shape));
  return {shape.begin() + 2, shape.end()};
}

PaddedWindow window_over(const OnnxNode& node, const Dims& input, const Shape& kernel) {
  PaddedWindow result{steps_of(node, input, kernel)};
  Window& window = result.window;
  window.input = input;
  const Shape pads = axis_list(node, "pads", 2 * std::ssize(kernel), 0);
  const std::string automatic = automatic_padding(node);
  for (int axis = 0; axis < window.rank(); ++axis) {
    const Dim length = input[axis];
    const int64_t stride = window.strides[axis];
    const int64_t reach = reach_of(window, axis);
    Dim before = pads[axis];
    Dim after = pads[window.rank() + axis];
    if (automatic.starts_with("SAME")) {
      const Dim total = max((ceil_div(length, stride) - 1) * stride + reach - length, 0);
      before = padding_before(total, automatic);
      after = total - before;
    }
    const Dim travel = length + before + after - reach;
    const bool rounds_up = node.flag("ceil_mode") && automatic == "NOTSET";
    Dim output = (rounds_up ? ceil_div(travel, stride) : floor_div(travel, stride)) + 1;
    // A window may overhang the end, but may not start in the padding.
    if (rounds_up && !holds_less((output - 1) * stride, length + before)) output = output - 1;
    if (holds_less(output, 1) || holds_less(length, 1)) {
      fail("its input {} is smaller than its kernel {}. Give the model larger inputs",
           to_string(input), to_string(kernel));
    }
    window.padding.push_back(before);
    window.output.push_back(output);
    result.padding_after.push_back(after);
  }
  return result;
}

Window window_onto(const OnnxNode& node, const Dims& output, const Shape& kernel) {
  Window window = steps_of(node, output, kernel);
  window.output = output;
  const int64_t rank = window.rank();
  const Shape pads = axis_list(node, "pads", 2 * rank, 0);
  const Shape extra = axis_list(node, "output_padding", rank, 0);
  const std::string automatic = automatic_padding(node);
  // Some files list the batch and the channels too.
  const Shape wanted = node.ints("output_shape", Shape());
  if (!wanted.empty() && std::ssize(wanted) != rank && std::ssize(wanted) != rank + 2) {
    fail("output_shape is {}, but must be {} numbers", to_string(wanted), rank);
  }
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t stride = window.strides[axis];
    const Dim whole = (output[axis] - 1) * stride + reach_of(window, axis) + extra[axis];
    Dim length = whole - pads[axis] - pads[rank + axis];
    Dim before = pads[axis];
    if (!wanted.empty() || automatic.starts_with("SAME")) {
      length = wanted.empty() ? output[axis] * stride : wanted.end()[axis - rank];
      before = padding_before(max(whole - length, 0), automatic);
    }
    if (holds_less(length, 1) || holds_less(output[axis], 1)) {
      fail("its input {} leaves nothing of its output. Give the model larger inputs",
           to_string(output));
    }
    window.padding.push_back(before);
    window.input.push_back(length);
  }
  return window;
}

}  // namespace onnxtrain
