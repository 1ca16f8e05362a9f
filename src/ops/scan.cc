#include "ops/scan.h"

#include <cmath>

#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/movement.h"

namespace onnxtrain::ops {
namespace {

Value apply_scan(const Values& inputs, int64_t axis, bool reversed) {
  return inputs[0].graph().apply(kLinearScan, inputs, {.ints = {axis, int64_t{reversed}}})[0];
}

// One place later along the axis, or earlier, with a zero coming in.
Value shifted(Value x, int64_t axis, bool later) {
  if (holds_less(x.dim(axis), 2)) return full_like(x, 0);
  Dims starts(x.rank());
  starts[axis] = later ? 1 : 0;
  return pad(slice_axis(x, axis, later ? 0 : 1, x.dim(axis) - 1), starts, x.shape(),
             Shape(x.rank(), 1));
}

// The gradient is a scan in the other direction.
Values scan_gradient(const Backward& backward) {
  const int64_t axis = backward.attrs().ints[0];
  const bool reversed = backward.attrs().ints[1] != 0;
  if (backward.wanted.size() == 1) return {apply_scan({backward.gradient()}, axis, !reversed)};
  const Value total = apply_scan({backward.gradient(), shifted(backward.input(1), axis, reversed)},
                                 axis, !reversed);
  return {total, total * shifted(backward.output(), axis, !reversed)};
}

template <class T>
void scan_all(const Signature& signature, Buffers buffers) {
  const Layout& layout = signature.outputs[0];
  const int64_t inner = layout.strides[signature.attrs().ints[0]];
  const int64_t slab = inner * layout.shape[signature.attrs().ints[0]];
  const int64_t step = signature.attrs().ints[1] != 0 ? -1 : 1;
  const T* terms = buffers.in<T>(0);
  const T* factors = signature.inputs.size() > 1 ? buffers.in<T>(1) : nullptr;
  T* y = buffers.out<T>();
  for (int64_t start = 0, total = layout.size(); start < total; start += slab) {
    int64_t at = step > 0 ? start : start + slab - 1;
    for (int64_t i = 0; i < inner; ++i, at += step) y[at] = terms[at];
    if (inner == 1 && factors == nullptr) {  // The sum stays in a register.
      T sum = y[at - step];
      for (int64_t i = 1; i < slab; ++i, at += step) y[at] = sum += terms[at];
      continue;
    }
    for (int64_t i = inner; i < slab; ++i, at += step) {
      y[at] = (factors != nullptr ? factors[at] : T{1}) * y[at - step * inner] + terms[at];
    }
  }
}

}  // namespace

const Op& kLinearScan = define({
    .name = "linear_scan",
    .infer = [](const Values& inputs, const Attrs&) -> Types {
      require_shape(inputs.back(), inputs[0].shape(), "factors");
      return {{common_dtype(inputs), inputs[0].shape()}};
    },
    .gradient = scan_gradient,
    .evaluate =
        [](const Signature& signature, Buffers buffers) {
          visit_number(signature.outputs[0].dtype,
                       [&]<class T>(T) { scan_all<T>(signature, buffers); });
        },
    .example = [](Sampler& s) -> Values {
      const Shape shape{2, s.size(), s.size()};
      Values inputs{s.floats(shape)};
      if (s.pick(0, 1) == 0) inputs.push_back(s.floats(shape, -1, 1));
      return {apply_scan(inputs, s.pick(0, 2), s.pick(0, 1) == 0)};
    },
});

const Op& kRunningArgMax = define({
    .name = "running_arg_max",
    .infer = [](const Values& inputs, const Attrs&) -> Types {
      return {{DType::kInt64, inputs[0].shape()}};
    },
    .evaluate =
        [](const Signature& signature, Buffers buffers) {
          const int64_t width = signature.inputs[0].shape.back();
          visit_number(signature.inputs[0].dtype, [&]<class T>(T) {
            for (int64_t start = 0, total = signature.inputs[0].size(); start < total;
                 start += width) {
              const T* x = buffers.in<T>(0) + start;
              for (int64_t i = 0, best = 0; i < width; ++i) {
                if (x[i] > x[best] || std::isnan(x[i])) best = i;
                buffers.out<int64_t>()[start + i] = best;
              }
            }
          });
        },
    .example = [](Sampler& s) -> Values { return {running_arg_max(s.floats({3, s.size()}))}; },
});

Value linear_scan(Value factors, Value terms, int64_t axis) {
  return apply_scan({terms, factors}, axis, false);
}

Value running_sum(Value x, int64_t axis) { return apply_scan({x}, axis, false); }

Value running_arg_max(Value x) { return x.graph().apply(kRunningArgMax, {x})[0]; }

}  // namespace onnxtrain::ops
