#include "ops/movement.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "ir/constants.h"
#include "ops/checks.h"

namespace onnxtrain::ops {
namespace {

Dims starts_of(const Attrs& attrs) {
  return {attrs.dims.begin(), attrs.dims.begin() + std::ssize(attrs.ints)};
}

Dims shape_of(const Attrs& attrs) {
  return {attrs.dims.begin() + std::ssize(attrs.ints), attrs.dims.end()};
}

Value apply_region(const Op& op, Value x, Dims starts, const Dims& shape, Shape steps) {
  starts.insert(starts.end(), shape.begin(), shape.end());
  return x.graph().apply(op, {x}, {.ints = std::move(steps), .dims = std::move(starts)})[0];
}

void require_inside(const Attrs& attrs, const Dims& part, const Dims& whole) {
  for (size_t axis = 0; axis < whole.size(); ++axis) {
    if (holds_equal(part[axis], 0)) continue;
    const Dim first = attrs.dims[axis];
    for (const Dim end : {first, first + (part[axis] - 1) * attrs.ints[axis]}) {
      if (holds_less(end, 0) || !holds_less(end, whole[axis])) {
        fail("position {} is outside axis {} of {}", end.hint(), axis, to_string(whole));
      }
    }
  }
}

Value simplify_region(const Op& op, Value x, const Attrs& attrs, const Type& type) {
  const bool forward = std::ranges::all_of(attrs.ints, [](int64_t step) { return step > 0; });
  if (forward && identical(x.shape(), type.shape)) return x;
  if (&op == &kSlice && x.is(kSlice)) {
    Dims starts = starts_of(x.node().attrs);
    Shape steps = x.node().attrs.ints;
    for (size_t axis = 0; axis < steps.size(); ++axis) {
      starts[axis] = starts[axis] + attrs.dims[axis] * steps[axis];
      steps[axis] *= attrs.ints[axis];
    }
    return apply_region(op, x.operand(0), starts, type.shape, steps);
  }
  if (!x.is(kTranspose)) return {};
  const Shape& order = x.node().attrs.ints;
  const Shape inverse = inverse_order(order);
  return transpose(apply_region(op, x.operand(0), permute(starts_of(attrs), inverse),
                                permute(type.shape, inverse), permute(attrs.ints, inverse)),
                   order);
}

struct RegionSample {
  Shape whole, starts, part, steps;

  explicit RegionSample(Sampler& sampler) {
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t step = sampler.pick(1, 2);
      const int64_t count = axis == 0 ? 2 : sampler.size();
      const int64_t first = sampler.pick(0, 2);
      const int64_t last = first + (count - 1) * step;
      const bool reversed = sampler.pick(0, 3) == 0;
      whole.push_back(last + sampler.pick(2, 3));
      starts.push_back(reversed ? last : first);
      part.push_back(count);
      steps.push_back(reversed ? -step : step);
    }
  }
};

Types infer_concat(const Values& inputs, const Attrs& attrs) {
  const int64_t axis = attrs.ints[0];
  Dims shape = inputs[0].shape();
  Dim length = 0;
  for (const Value input : inputs) {
    if (input.rank() == std::ssize(shape)) shape[axis] = input.dim(axis);
    require_shape(input, shape, "each part");
    length = length + input.dim(axis);
  }
  shape[axis] = length;
  return {{common_dtype(inputs), shape}};
}

Value simplify_concat(const Values& inputs, const Attrs& attrs, const Type& /*type*/) {
  if (inputs.size() == 1) return inputs[0];
  // Such as a decoder's empty cache.
  if (inputs.size() == 2 && inputs[0].dim(attrs.ints[0]).is(0)) return inputs[1];
  const Shape& order = inputs[0].node().attrs.ints;
  Values parts;
  for (const Value input : inputs) {
    if (!input.is(kTranspose) || input.node().attrs.ints != order) return {};
    parts.push_back(input.operand(0));
  }
  return transpose(concat(parts, order[attrs.ints[0]]), order);
}

}  // namespace

const Op& kReshape = define({
    .name = "reshape",
    .infer = [](const Values& inputs, const Attrs& attrs) -> Types {
      if (!holds_equal(inputs[0].size(), product(attrs.dims))) {
        fail("cannot reshape {} to {}", to_string(inputs[0].shape()), to_string(attrs.dims));
      }
      return {{inputs[0].dtype(), attrs.dims}};
    },
    .gradient = [](const Backward& backward) -> Values {
      return {reshape(backward.gradient(), backward.input(0).shape())};
    },
    .view = [](const Signature& signature) { return View{dense_strides(signature.dims)}; },
    .simplify = [](const Values& inputs, const Attrs& attrs, const Type&) -> Value {
      const Value x = inputs[0];
      if (identical(x.shape(), attrs.dims)) return x;
      if (x.is(kBroadcast) && x.operand(0).size().is(1)) {
        return broadcast(reshape(x.operand(0), {}), attrs.dims);
      }
      return x.is(kReshape) ? reshape(x.operand(0), attrs.dims) : Value();
    },
    .moved_inputs = 1,
    .keeps_order = true,
    .example = [](Sampler& s) -> Values {
      const Value x = s.floats({s.size(), 2, s.size()});
      return {reshape(x, {x.dim(2), x.dim(0) * 2})};
    },
});

const Op& kTranspose = define({
    .name = "transpose",
    .infer = [](const Values& inputs, const Attrs& attrs) -> Types {
      if (!std::ranges::is_permutation(attrs.ints, axis_range(0, inputs[0].rank()))) {
        fail("{} is not an order of the axes of {}", to_string(attrs.ints),
             to_string(inputs[0].shape()));
      }
      return {{inputs[0].dtype(), permute(inputs[0].shape(), attrs.ints)}};
    },
    .gradient = [](const Backward& backward) -> Values {
      return {transpose(backward.gradient(), inverse_order(backward.attrs().ints))};
    },
    .view =
        [](const Signature& signature) {
          return View{permute(signature.inputs[0].strides, signature.attrs().ints)};
        },
    .simplify = [](const Values& inputs, const Attrs& attrs, const Type& type) -> Value {
      const Value x = inputs[0];
      if (x.is(kTranspose))
        return transpose(x.operand(0), permute(x.node().attrs.ints, attrs.ints));
      Shape moved = attrs.ints;
      std::erase_if(moved, [x](int64_t axis) { return x.dim(axis).is(1); });
      return std::ranges::is_sorted(moved) ? reshape(x, type.shape) : Value();
    },
    .moved_inputs = 1,
    .example = [](Sampler& s) -> Values {
      Shape order{0, 1, 2, 3};
      for (int64_t turns = s.pick(1, 23); turns > 0; --turns) std::ranges::next_permutation(order);
      return {transpose(s.floats({2, s.size(), 3, s.size()}), order)};
    },
});

const Op& kBroadcast = define({
    .name = "broadcast",
    .infer = [](const Values& inputs, const Attrs& attrs) -> Types {
      if (!holds_equal(broadcast_shapes(attrs.dims, inputs[0].shape()), attrs.dims)) {
        fail("cannot broadcast {} to {}", to_string(inputs[0].shape()), to_string(attrs.dims));
      }
      return {{inputs[0].dtype(), attrs.dims}};
    },
    .gradient = [](const Backward& backward) -> Values { return {backward.gradient()}; },
    .view =
        [](const Signature& signature) {
          return View{signature.inputs[0].strides_over(signature.dims)};
        },
    .simplify = [](const Values& inputs, const Attrs& attrs, const Type&) -> Value {
      const Value x = inputs[0];
      if (identical(x.shape(), attrs.dims)) return x;
      return x.is(kBroadcast) ? broadcast(x.operand(0), attrs.dims) : Value();
    },
    .moved_inputs = 1,
    .example = [](Sampler& s) -> Values {
      const Value x = s.floats({s.size(), 1, s.pick(0, 1) == 0 ? 1 : s.size()});
      return {broadcast(x, {2, x.dim(0), 3, x.dim(2).is(1) ? 5 : x.dim(2)})};
    },
});

const Op& kSlice = define({
    .name = "slice",
    .infer = [](const Values& inputs, const Attrs& attrs) -> Types {
      require_inside(attrs, shape_of(attrs), inputs[0].shape());
      return {{inputs[0].dtype(), shape_of(attrs)}};
    },
    .gradient = [](const Backward& backward) -> Values {
      return {pad(backward.gradient(), starts_of(backward.attrs()), backward.input(0).shape(),
                  backward.attrs().ints)};
    },
    .view = [](const Signature& signature) { return slice_view(signature, signature.inputs[0]); },
    .simplify = [](const Values& inputs, const Attrs& attrs,
                   const Type& type) { return simplify_region(kSlice, inputs[0], attrs, type); },
    .moved_inputs = 1,
    .example = [](Sampler& s) -> Values {
      const RegionSample region(s);
      return {slice(s.floats(region.whole), to_dims(region.starts), to_dims(region.part),
                    region.steps)};
    },
});

const Op& kPad = define({
    .name = "pad",
    .infer = [](const Values& inputs, const Attrs& attrs) -> Types {
      require_inside(attrs, inputs[0].shape(), shape_of(attrs));
      return {{inputs[0].dtype(), shape_of(attrs)}};
    },
    .gradient = [](const Backward& backward) -> Values {
      return {slice(backward.gradient(), starts_of(backward.attrs()), backward.input(0).shape(),
                    backward.attrs().ints)};
    },
    .evaluate =
        [](const Signature& signature, Buffers buffers) {
          const Layout& part = signature.inputs[0];
          const View view = slice_view(signature, signature.outputs[0]);
          const size_t width = size_of(part.dtype);
          std::memset(buffers.out(), 0, signature.outputs[0].byte_size());
          StridedWalk(part.shape, part.strides, view.strides)
              .copy(buffers.in(0), buffers.out() + view.offset * width, width);
        },
    .simplify = [](const Values& inputs, const Attrs& attrs,
                   const Type& type) { return simplify_region(kPad, inputs[0], attrs, type); },
    .example = [](Sampler& s) -> Values {
      const RegionSample region(s);
      return {
          pad(s.floats(region.part), to_dims(region.starts), to_dims(region.whole), region.steps)};
    },
});

const Op& kAddToSlice = define({
    .name = "add_to_slice",
    .infer = [](const Values& inputs, const Attrs&) -> Types {
      return {{common_dtype(inputs), inputs[0].shape()}};
    },
    .gradient = [](const Backward& backward) -> Values {
      return {backward.gradient(), slice(backward.gradient(), starts_of(backward.attrs()),
                                         backward.input(1).shape(), backward.attrs().ints)};
    },
    .evaluate =
        [](const Signature& signature, Buffers buffers) {
          const Layout& part = signature.inputs[1];
          const View view = slice_view(signature, signature.outputs[0]);
          const StridedWalk walk(part.shape, part.strides, view.strides);
          std::memcpy(buffers.out(), buffers.in(0), signature.outputs[0].byte_size());
          visit_float(part.dtype, [&]<class T>(T) {
            walk.add(buffers.in<T>(1), buffers.out<T>() + view.offset, 0, walk.size());
          });
        },
    .example =
        [](Sampler& s) {
          const RegionSample region(s);
          const Value part = s.floats(region.part);
          const Value padded =
              pad(part, to_dims(region.starts), to_dims(region.whole), region.steps);
          return part.graph().apply(kAddToSlice, {s.floats(region.whole), part},
                                    padded.node().attrs);
        },
});

const Op& kConcat = define({
    .name = "concat",
    .infer = infer_concat,
    .gradient =
        [](const Backward& backward) {
          const int64_t axis = backward.attrs().ints[0];
          Dims lengths;
          for (const Value input : backward.node.inputs) lengths.push_back(input.dim(axis));
          return split(backward.gradient(), axis, lengths);
        },
    .evaluate =
        [](const Signature& signature, Buffers buffers) {
          const Shape offsets = concat_offsets(signature);
          for (size_t i = 0; i < offsets.size(); ++i) {
            const Layout& part = signature.inputs[i];
            const size_t width = size_of(part.dtype);
            StridedWalk(part.shape, part.strides, signature.outputs[0].strides)
                .copy(buffers.in(i), buffers.out() + offsets[i] * width, width);
          }
        },
    .simplify = simplify_concat,
    .moved_inputs = kAllInputs,
    .example = [](Sampler& s) -> Values {
      const int64_t axis = s.pick(0, 2);
      Shape shape{2, s.size(), s.size()};
      Values parts;
      for (int i = 0; i < 3; ++i) {
        shape[axis] = s.pick(1, 4);
        parts.push_back(s.floats(shape));
      }
      return {concat(parts, axis)};
    },
});

const Op& kCopy = define({
    .name = "copy",
    .infer = [](const Values& inputs, const Attrs&) -> Types { return {inputs[0].type()}; },
    .gradient = [](const Backward& backward) -> Values { return {backward.gradient()}; },
    .evaluate =
        [](const Signature& signature, Buffers buffers) {
          std::memcpy(buffers.out(), buffers.in(0), signature.outputs[0].byte_size());
        },
    .example =
        [](Sampler& s) {
          const Value x = swap_last_axes(s.floats({2, s.size(), s.size()}));
          return x.graph().apply(kCopy, {x});
        },
});

Value reshape(Value x, Dims shape) {
  return x.graph().apply(kReshape, {x}, {.dims = std::move(shape)})[0];
}

Value transpose(Value x, Shape order) {
  return x.graph().apply(kTranspose, {x}, {.ints = std::move(order)})[0];
}

Value broadcast(Value x, Dims shape) {
  return x.graph().apply(kBroadcast, {x}, {.dims = std::move(shape)})[0];
}

Value slice(Value x, const Dims& starts, const Dims& shape, Shape steps) {
  return apply_region(kSlice, x, starts, shape, std::move(steps));
}

Value pad(Value x, const Dims& starts, const Dims& shape, Shape steps) {
  return apply_region(kPad, x, starts, shape, std::move(steps));
}

Value concat(const Values& parts, int64_t axis) {
  return parts[0].graph().apply(kConcat, parts, {.ints = {checked_axis(axis, parts[0].rank())}})[0];
}

Value slice_axis(Value x, int64_t axis, Dim start, Dim length) {
  axis = checked_axis(axis, x.rank());
  Dims starts(x.rank());
  Dims shape = x.shape();
  starts[axis] = start;
  shape[axis] = length;
  return slice(x, starts, shape, Shape(x.rank(), 1));
}

Values split(Value x, int64_t axis, const Dims& lengths) {
  Values parts;
  Dim start = 0;
  for (const Dim length : lengths) {
    parts.push_back(slice_axis(x, axis, start, length));
    start = start + length;
  }
  if (!holds_equal(start, x.dim(axis)))
    fail("its parts add up to {}, not {}", start.hint(), x.dim(axis).hint());
  return parts;
}

Value stack(const Values& parts, int64_t axis) {
  if (parts.empty()) fail("there is nothing to stack");
  Values expanded;
  for (const Value part : parts) expanded.push_back(unsqueeze(part, axis));
  return concat(expanded, axis);
}

Values unstack(Value x, int64_t axis) {
  axis = checked_axis(axis, x.rank());
  Values parts = split(x, axis, Dims(x.dim(axis).pin(), 1));
  for (Value& part : parts) part = squeeze(part, {axis});
  return parts;
}

Value move_axis(Value x, int64_t from, int64_t to) {
  from = checked_axis(from, x.rank());
  Shape order = axis_range(0, x.rank());
  order.erase(order.begin() + from);
  order.insert(order.begin() + checked_axis(to, x.rank()), from);
  return transpose(x, order);
}

Value swap_last_axes(Value x) { return move_axis(x, -1, -2); }

Value flip(Value x, int64_t axis) {
  Dims starts(x.rank());
  Shape steps(x.rank(), 1);
  starts[axis] = x.dim(axis) - 1;
  steps[axis] = -1;
  return slice(x, starts, x.shape(), steps);
}

Value with_rank(Value x, int64_t rank) {
  Dims shape = x.shape();
  shape.insert(shape.begin(), std::max<int64_t>(rank - x.rank(), 0), 1);
  return reshape(x, shape);
}

Value unsqueeze(Value x, int64_t axis) {
  Dims shape = x.shape();
  shape.insert(shape.begin() + checked_axis(axis, x.rank() + 1), 1);
  return reshape(x, shape);
}

Value squeeze(Value x, const Shape& axes) {
  std::vector<bool> dropped(x.rank());
  for (const int64_t axis : axes) dropped[checked_axis(axis, x.rank())] = true;
  Dims shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (!dropped[axis]) shape.push_back(x.dim(axis));
  }
  return reshape(x, shape);
}

Value flatten(Value x, int64_t axis) {
  if (axis != x.rank()) axis = checked_axis(axis, x.rank());
  const std::span<const Dim> shape = x.shape();
  return reshape(x, {product(shape.first(axis)), product(shape.subspan(axis))});
}

Value full_like(Value like, double number) {
  return broadcast(scalar_like(like, number), like.shape());
}

View slice_view(const Signature& signature, const Layout& whole) {
  View view{whole.strides};
  for (size_t axis = 0; axis < view.strides.size(); ++axis) {
    view.offset += signature.dims[axis] * whole.strides[axis];
    view.strides[axis] *= signature.attrs().ints[axis];
  }
  return view;
}

Shape concat_offsets(const Signature& signature) {
  const int64_t axis = signature.attrs().ints[0];
  Shape offsets;
  int64_t start = 0;
  for (const Layout& part : signature.inputs) {
    offsets.push_back(start * signature.outputs[0].strides[axis]);
    start += part.shape[axis];
  }
  return offsets;
}

}  // namespace onnxtrain::ops
