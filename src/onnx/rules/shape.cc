#include <cmath>

#include "base/error.h"
#include "onnx/node.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"

// ONNX ops that make, measure and rearrange tensors.
namespace onnxtrain {
namespace {

using namespace ops;

Results lower_constant(const OnnxNode& node) {
  const auto list = [](const auto& numbers) { return Tensor({std::ssize(numbers)}, numbers); };
  Graph& graph = node.graph();
  if (node.has("value_float")) return {scalar(graph, node.real("value_float"), DType::kFloat32)};
  if (node.has("value_int")) return {sizes(graph, {node.integer("value_int")}, {})};
  if (node.has("value_floats"))
    return {constant(graph, list(node.reals("value_floats")).to(DType::kFloat32))};
  if (node.has("value_ints")) return {constant(graph, list(node.ints("value_ints")))};
  return {node.tensor("value")};
}

Results lower_constant_of_shape(const OnnxNode& node) {
  Traced fill = node.has("value") ? node.tensor("value") : scalar(node.graph(), 0, DType::kFloat32);
  fill.tensor = broadcast(reshape(fill.tensor, {}), node.sizes_input(0));
  return {fill};
}

Results lower_shape(const OnnxNode& node) {
  const Dims& shape = node.input(0).shape();
  const int64_t rank = std::ssize(shape);
  const auto bound = [rank](int64_t axis) {
    return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  const int64_t start = bound(node.integer("start", 0));
  const int64_t end = std::max(start, bound(node.integer("end", rank)));
  return {sizes(node.graph(), Dims(shape.begin() + start, shape.begin() + end), {end - start})};
}

Results lower_reshape(const OnnxNode& node) {
  const Value x = node.input(0);
  Dims shape = node.sizes_input(1);
  Dim* open = nullptr;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (!node.flag("allowzero") && holds_equal(shape[axis], 0))
      shape[axis] = x.dim(checked_axis(axis, x.rank()));
    if (open == nullptr && holds_equal(shape[axis], -1)) *(open = &shape[axis]) = 1;
  }
  if (open != nullptr) *open = floor_div(x.size(), product(shape));
  return {reshape(x, shape)};
}

Results lower_squeeze(const OnnxNode& node) {
  const Value x = node.input(0);
  if (const std::optional<Dims> axes = node.list("axes", 1)) return {squeeze(x, pin(*axes))};
  Dims shape = x.shape();
  std::erase_if(shape, [](Dim size) { return holds_equal(size, 1); });
  return {reshape(x, shape)};
}

Results lower_unsqueeze(const OnnxNode& node) {
  Dims shape = node.input(0).shape();
  Shape axes = node.has("axes") ? node.ints("axes") : node.ints_input(1);
  const int64_t rank = std::ssize(shape) + std::ssize(axes);
  for (int64_t& axis : axes) axis = checked_axis(axis, rank);
  std::ranges::sort(axes);
  if (std::ranges::adjacent_find(axes) != axes.end())
    fail("an axis appears twice in {}", to_string(axes));
  for (const int64_t axis : axes) shape.insert(shape.begin() + axis, 1);
  return {reshape(node.input(0), shape)};
}

Results lower_transpose(const OnnxNode& node) {
  Shape reversed = axis_range(0, node.input(0).rank());
  std::ranges::reverse(reversed);
  return {transpose(node.input(0), node.ints("perm", reversed))};
}

Results lower_expand(const OnnxNode& node) {
  return {broadcast(node.input(0), broadcast_shapes(node.input(0).shape(), node.sizes_input(1)))};
}

Results lower_concat(const OnnxNode& node) {
  Values parts = node.inputs();
  // Exporters write an empty part as shape [0], whatever the rank of the others.
  std::erase_if(parts, [](Value part) { return part.rank() == 1 && part.dim(0).is(0); });
  return {parts.empty() ? node.input(0) : concat(parts, node.integer("axis"))};
}

// Python's rule for one end of a slice.
Dim slice_bound(Dim bound, Dim size, Dim low, Dim high) {
  if (holds_less(bound, 0)) bound = holds_less(bound, size * -1) ? low : bound + size;
  return holds_less(high, bound) ? high : bound;
}

Results lower_slice(const OnnxNode& node) {
  const Value x = node.input(0);
  const Dims firsts = node.has("starts") ? to_dims(node.ints("starts")) : node.sizes_input(1);
  const Dims lasts = node.has("ends") ? to_dims(node.ints("ends")) : node.sizes_input(2);
  const Shape axes = pin(node.list("axes", 3).value_or(to_dims(axis_range(0, std::ssize(firsts)))));
  const Shape given_steps = node.has_input(4) ? node.ints_input(4) : Shape(firsts.size(), 1);
  if (lasts.size() != firsts.size() || axes.size() != firsts.size() ||
      given_steps.size() != firsts.size()) {
    fail("its starts, ends, axes and steps differ in length");
  }
  Dims starts(x.rank());
  Dims shape = x.shape();
  Shape steps(x.rank(), 1);
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t axis = checked_axis(axes[i], x.rank());
    const int64_t step = steps[axis] = std::clamp<int64_t>(given_steps[i], -INT32_MAX, INT32_MAX);
    if (step == 0) fail("a step is zero");
    const Dim size = x.dim(axis);
    const Dim high = step > 0 ? size : size - 1;
    starts[axis] = slice_bound(firsts[i], size, 0, high);
    const Dim distance =
        (slice_bound(lasts[i], size, step > 0 ? 0 : -1, high) - starts[axis]) * (step > 0 ? 1 : -1);
    shape[axis] = holds_less(0, distance) ? ceil_div(distance, std::abs(step)) : 0;
  }
  return {slice(x, starts, shape, steps)};
}

Results lower_split(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t axis = checked_axis(node.integer("axis", 0), x.rank());
  const int count = node.output_count();
  Dims even(count, ceil_div(x.dim(axis), count));
  even.back() = x.dim(axis) - even[0] * (count - 1);
  const Values parts = split(x, axis, node.list("split", 1).value_or(even));
  return {parts.begin(), parts.end()};
}

Results lower_range(const OnnxNode& node) {
  const Value start = node.input(0);
  const Value step = node.input(2);
  for (int i = 0; i < 3; ++i) reshape(node.input(i), {});
  Dim count;
  if (is_float(start.dtype())) {
    const double steps =
        (node.floats_input(1)[0] - node.floats_input(0)[0]) / node.floats_input(2)[0];
    if (!(std::abs(steps) < 1e15)) fail("the range has no end");
    count = static_cast<int64_t>(std::ceil(steps));
  } else {
    const int64_t by = node.ints_input(2)[0];
    count = ceil_div((node.sizes_input(1)[0] - node.sizes_input(0)[0]) * (by < 0 ? -1 : 1),
                     std::abs(by));
  }
  return {start + cast(iota(node.graph(), holds_less(count, 0) ? 0 : count), start.dtype()) * step};
}

const bool kAdded = add_lowerings({
    {"Concat", lower_concat},
    {"Constant", lower_constant},
    {"ConstantOfShape", lower_constant_of_shape},
    {"Expand", lower_expand},
    {"Flatten",
     [](const OnnxNode& node) -> Results {
       return {flatten(node.input(0), node.integer("axis", 1))};
     }},
    {"Identity", [](const OnnxNode& node) -> Results { return {node.traced(0)}; }},
    {"Range", lower_range},
    {"Reshape", lower_reshape},
    {"Shape", lower_shape},
    {"Size",
     [](const OnnxNode& node) -> Results {
       return {sizes(node.graph(), {node.input(0).size()}, {})};
     }},
    {"Slice", lower_slice},
    {"Split", lower_split},
    {"Squeeze", lower_squeeze},
    {"Transpose", lower_transpose},
    {"Unsqueeze", lower_unsqueeze},
});

}  // namespace
}  // namespace onnxtrain
