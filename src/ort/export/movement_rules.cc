#include <array>

#include "ops/indexing.h"
#include "ops/movement.h"
#include "ort/export/rules.h"

namespace onnxtrain {
namespace {

using namespace ops;

Dim positive_part(Dim dim) { return max(dim, 0); }

// Combines `updates` into `table`, which has `shape`, at `count` indices along one axis.
// ScatterND would need no copies of the indices, but ONNX Runtime's races where they repeat.
std::string scatter_along(NodeWriter& out, const std::string& table, const Dims& shape,
                          int64_t axis, const std::string& indices, Dim count,
                          const std::string& updates, Combine combine) {
  constexpr std::array kReductions{"none", "add", "mul", "max", "min"};
  const Dim outer = product(std::span(shape).first(axis));
  const Dim inner = product(std::span(shape).subspan(axis + 1));
  const Dims rows{outer, count, inner};
  const Names inputs{out.reshape(table, {outer, shape[axis], inner}),
                     out.add("Expand", {out.reshape(indices, {1, count, 1}), out.sizes(rows)}),
                     out.reshape(updates, rows)};
  const std::string reduction = kReductions.at(static_cast<size_t>(combine));
  return out.reshape(out.add("ScatterElements", inputs, {{"axis", 1}, {"reduction", reduction}}),
                     shape);
}

Names write_scatter_add(NodeWriter& out, const Node& node, const Names& inputs) {
  const auto& [dtype, shape] = node.types[0];
  return {scatter_along(out, out.zeros(shape, dtype), shape, node.attrs.ints[0], inputs[1],
                        node.inputs[1].size(), inputs[0], Combine::kAdd)};
}

Names write_scatter(NodeWriter& out, const Node& node, const Names& inputs) {
  return {scatter_along(out, inputs[0], node.types[0].shape, 0, inputs[1], node.inputs[1].size(),
                        inputs[2], static_cast<Combine>(node.attrs.ints[1]))};
}

// A slice, or the pad that undoes one. Axes with a step go through their indices, one by one.
Names write_slice_or_pad(NodeWriter& out, const Node& node, const Names& inputs) {
  const bool pads = node.op == &kPad;
  const Dims& shape = node.types[0].shape;
  Type type = node.inputs[0].type();
  std::string x = inputs[0];
  Dims starts(shape.size());
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    const Dim start = node.attrs.dims[axis];
    const int64_t step = node.attrs.ints[axis];
    if (step == 1) {
      starts[axis] = pads ? start * -1 : start;
      continue;
    }
    const Dim before = std::exchange(type.shape[axis], shape[axis]);
    const std::string indices = out.range(start, pads ? before : shape[axis], step);
    x = pads ? scatter_along(out, out.zeros(type.shape, type.dtype), type.shape, axis, indices,
                             before, x, Combine::kReplace)
             : out.add("Gather", {x, indices}, {{"axis", axis}});
  }
  if (!pads) {
    Dims ends = starts;
    for (size_t axis = 0; axis < ends.size(); ++axis) ends[axis] = ends[axis] + shape[axis];
    return {out.add("Slice", {x, out.sizes(starts), out.sizes(ends)})};
  }
  return {write_region(out, x, type, starts, shape)};
}

Names write_sizes(NodeWriter& out, const Node& node, const Names& /*inputs*/) {
  const std::string sizes = out.reshape(out.sizes(node.attrs.dims), node.types[0].shape);
  return {node.attrs.dtype == DType::kInt64 ? sizes : out.cast(sizes, node.attrs.dtype)};
}

Names write_constant(NodeWriter& out, const Node& node, const Names& /*inputs*/) {
  return {out.constant(node.attrs.tensor)};
}

Names write_iota(NodeWriter& out, const Node& node, const Names& /*inputs*/) {
  return {out.range(0, node.attrs.dims[0])};
}

Names write_reshape(NodeWriter& out, const Node& node, const Names& inputs) {
  return {out.reshape(inputs[0], node.attrs.dims)};
}

Names write_transpose(NodeWriter& out, const Node& node, const Names& inputs) {
  return {out.transpose(inputs[0], node.attrs.ints)};
}

Names write_broadcast(NodeWriter& out, const Node& node, const Names& inputs) {
  // ONNX Runtime does not expand an axis of one to none.
  if (product(node.attrs.dims).is(0))
    return {out.reshape(out.constant(Tensor::zeros(node.types[0].dtype, {0})), node.attrs.dims)};
  return {out.add("Expand", {inputs[0], out.sizes(node.attrs.dims)})};
}

Names write_along_axis(NodeWriter& out, const Node& node, const Names& inputs) {
  return {
      out.add(node.op == &kConcat ? "Concat" : "Gather", inputs, {{"axis", node.attrs.ints[0]}})};
}

}  // namespace

std::string write_region(NodeWriter& out, std::string x, const Type& whole, const Dims& starts,
                         const Dims& shape, double fill) {
  const size_t rank = shape.size();
  Dims pads(2 * rank);
  Dims firsts(rank);
  Dims ends(rank);
  bool cuts = false;
  for (size_t axis = 0; axis < rank; ++axis) {
    const Dim overhang = starts[axis] + shape[axis] - whole.shape[axis];
    pads[axis] = positive_part(starts[axis] * -1);
    pads[rank + axis] = positive_part(overhang);
    firsts[axis] = positive_part(starts[axis]);
    ends[axis] = firsts[axis] + shape[axis];
    cuts = cuts || !firsts[axis].is(0) || !identical(pads[rank + axis], overhang);
  }
  if (!identical(pads, Dims(2 * rank)))
    x = out.add("Pad", {x, out.sizes(pads), out.scalar(fill, whole.dtype)});
  return cuts ? out.add("Slice", {x, out.sizes(firsts), out.sizes(ends)}) : x;
}

ExportRules movement_rules() {
  return {{&kConstant, write_constant},
          {&kSizes, write_sizes},
          {&kIota, write_iota},
          {&kReshape, write_reshape},
          {&kTranspose, write_transpose},
          {&kBroadcast, write_broadcast},
          {&kSlice, write_slice_or_pad},
          {&kPad, write_slice_or_pad},
          {&kConcat, write_along_axis},
          {&kGather, write_along_axis},
          {&kScatterAdd, write_scatter_add},
          {&kScatter, write_scatter}};
}

}  // namespace onnxtrain
