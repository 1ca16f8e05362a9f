#include "base/error.h"
#include "onnx/node.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"

// ONNX ops that extend a tensor with a constant or with its own elements.
namespace onnxtrain {
namespace {

using namespace ops;

Value non_negative_remainder(Value x, Dim period) {
  const Value divisor = size_like(x, period);
  return remainder(remainder(x, divisor) + divisor, divisor);
}

// For each place along a padded axis, the element that it repeats.
Value sources(Graph& graph, const std::string& mode, Dim size, Dim before, Dim after) {
  if (holds_less(size, 1)) fail("an empty axis has nothing to repeat");
  const Value places = iota(graph, before + size + after) - sizes(graph, {before}, {});
  const Value last = size_like(places, size - 1);
  if (mode == "edge") return minimum(maximum(places, 0), last);
  if (mode == "wrap") return non_negative_remainder(places, size);
  if (mode != "reflect") fail("the mode '{}' is not supported", mode);
  return last - abs(non_negative_remainder(places, max(size * 2 - 2, 1)) - last);
}

Value pad_with(Value x, const Dims& before, const Dims& after, Value fill) {
  Dims shape = x.shape();
  for (int axis = 0; axis < x.rank(); ++axis)
    shape[axis] = before[axis] + shape[axis] + after[axis];
  const Shape steps(x.rank(), 1);
  const Value padded = pad(x, before, shape, steps);
  if (!fill || scalar_value(fill) == 0) return padded;
  const Value inside =
      pad(broadcast(scalar(x.graph(), 1, DType::kBool), x.shape()), before, shape, steps);
  return where(inside, padded, reshape(fill, {}));
}

// A negative amount cuts. It may cut into the constant at the other end, but what it cuts is
// never repeated.
Value pad_or_cut(Value x, Dims before, Dims after, const std::string& mode, Value fill) {
  const auto take_cuts = [](Dims& amounts) {
    Dims cuts;
    for (Dim& amount : amounts)
      cuts.push_back(holds_less(amount, 0) ? std::exchange(amount, 0) * -1 : 0);
    return cuts;
  };
  const Dims first = take_cuts(before);
  const Dims last = take_cuts(after);
  if (mode == "constant") x = pad_with(x, before, after, fill);
  for (int axis = 0; axis < x.rank(); ++axis) {
    x = slice_axis(x, axis, first[axis], x.dim(axis) - first[axis] - last[axis]);
    if (mode == "constant" || (before[axis].is(0) && after[axis].is(0))) continue;
    x = gather(x, sources(x.graph(), mode, x.dim(axis), before[axis], after[axis]), axis);
  }
  return x;
}

Results lower_pad(const OnnxNode& node) {
  const Value x = node.input(0);
  const Dims pads = node.has("pads") ? to_dims(node.ints("pads")) : node.sizes_input(1);
  const Shape axes = node.has_input(3) ? node.ints_input(3) : axis_range(0, x.rank());
  if (pads.size() != 2 * axes.size()) fail("it has {} pads for {} axes", pads.size(), axes.size());
  Dims before(x.rank());
  Dims after(x.rank());
  for (size_t i = 0; i < axes.size(); ++i) {
    before[checked_axis(axes[i], x.rank())] = pads[i];
    after[checked_axis(axes[i], x.rank())] = pads[axes.size() + i];
  }
  const Value fill =
      node.has("value") ? scalar_like(x, node.real("value")) : node.optional_input(2);
  return {pad_or_cut(x, before, after, node.string("mode", "constant"), fill)};
}

Results lower_tile(const OnnxNode& node) {
  const Value x = node.input(0);
  const Dims repeats = node.sizes_input(1);
  if (std::ssize(repeats) != x.rank())
    fail("it has {} repeats for {} axes", repeats.size(), x.rank());
  Dims spaced, repeated, shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (!repeats[axis].is(1)) {
      spaced.emplace_back(1);
      repeated.push_back(repeats[axis]);
    }
    spaced.push_back(x.dim(axis));
    repeated.push_back(x.dim(axis));
    shape.push_back(repeats[axis] * x.dim(axis));
  }
  return {reshape(broadcast(reshape(x, spaced), repeated), shape)};
}

const bool kAdded = add_lowerings({{"Pad", lower_pad}, {"Tile", lower_tile}});

}  // namespace
}  // namespace onnxtrain
