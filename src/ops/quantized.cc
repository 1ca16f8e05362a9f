#include "ops/quantized.h"

#include "base/error.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/reduce.h"

namespace onnxtrain::ops {
namespace {

Type matrix_type(const Values& inputs, const Attrs& attrs) {
  const Packing packing = Packing::from(attrs);
  const int64_t bytes = ceil_div(packing.rows * packing.row_stride * packing.bits, 8);
  if (size_of(inputs[kCodes].dtype()) != 1 || !holds_equal(inputs[kCodes].size(), bytes))
    fail("needs {} bytes of codes, but got {}", bytes, to_string(inputs[kCodes].type()));
  const int64_t blocks = packing.blocks_down() * packing.blocks_across();
  for (const Value setting : {inputs[kScales], inputs[kZeroPoints]}) {
    require_float(setting);
    if (!setting.size().is(1) && !holds_equal(setting.size(), blocks)) {
      fail("needs a scale and a zero point for each of {} blocks, but got {}", blocks,
           to_string(setting.shape()));
    }
  }
  return {common_dtype({inputs[kScales], inputs[kZeroPoints]}), {packing.rows, packing.columns}};
}

// In arithmetic, which any runtime has, and not in shifts.
Value codes_as_floats(Value codes, const Packing& packing, DType dtype) {
  Value all = cast(reshape(codes, {codes.size()}), dtype);
  if (packing.bits < 8) {
    const double levels = 1 << packing.bits;
    Values fields;
    for (int64_t bit = 0; bit < 8; bit += packing.bits) {
      const Value rest = floor(all / levels);
      fields.push_back(all - rest * levels);
      all = rest;
    }
    all = reshape(stack(fields, 1), {codes.size() * std::ssize(fields)});
    if (packing.is_signed) all = all - floor(all / (levels / 2)) * levels;
  }
  const Value padded = slice_axis(all, 0, 0, packing.rows * packing.row_stride);
  return slice_axis(reshape(padded, {packing.rows, packing.row_stride}), 1, 0, packing.columns);
}

// The block of each row, or of each column.
Value blocks_along(Graph& graph, const Packing& packing, int axis) {
  return iota(graph, axis == 0 ? packing.rows : packing.columns) /
         static_cast<double>(axis == 0 ? packing.block_rows : packing.block_columns);
}

// A scale or a zero point for each element.
Value spread(Value setting, const Packing& packing) {
  if (setting.size().is(1)) return reshape(setting, {});
  setting = reshape(setting, {packing.blocks_down(), packing.blocks_across()});
  for (const int axis : {0, 1})
    setting = gather(setting, blocks_along(setting.graph(), packing, axis), axis);
  return setting;
}

// The transpose of `spread`.
Value sum_blocks(Value x, Value setting, const Packing& packing) {
  if (setting.size().is(1)) return reshape(sum_all(x), setting.shape());
  x = scatter_add(x, blocks_along(x.graph(), packing, 0), 0, {packing.blocks_down(), x.dim(1)});
  x = scatter_add(x, blocks_along(x.graph(), packing, 1), 1, {x.dim(0), packing.blocks_across()});
  return reshape(x, setting.shape());
}

Values dequantize_gradient(const Backward& backward) {
  const Packing packing = Packing::from(backward.attrs());
  const Value scales = backward.input(kScales);
  const Value zero_points = backward.input(kZeroPoints);
  const Value g = backward.gradient();
  const Value centered =
      dequantize(scalar_like(g, 1), backward.input(kCodes), zero_points, packing);
  return {sum_blocks(g * centered, scales, packing),
          {},
          sum_blocks(-g * spread(scales, packing), zero_points, packing)};
}

Value matrix_of(const Values& inputs, const Attrs& attrs) {
  return dequantize(inputs[kScales], inputs[kCodes], inputs[kZeroPoints], Packing::from(attrs));
}

Types infer_matmul(const Values& inputs, const Attrs& attrs) {
  const Type matrix = matrix_type(inputs, attrs);
  Dims shape = inputs[kQuantizedInputs].shape();
  shape.back() = matrix.shape[is_transposed(attrs) ? 0 : 1];
  return {{matrix.dtype, shape}};
}

Values decompose_matmul(const Values& inputs, const Attrs& attrs) {
  const Value matrix = matrix_of(inputs, attrs);
  const Value y =
      matmul(inputs[kQuantizedInputs], is_transposed(attrs) ? swap_last_axes(matrix) : matrix);
  return {inputs.size() > kQuantizedInputs + 1 ? y + inputs.back() : y};
}

struct QuantizedSample {
  Packing packing;
  Values inputs;

  explicit QuantizedSample(Sampler& s) {
    packing = {.bits = 2 << s.pick(0, 2),
               .is_signed = s.pick(0, 1) == 0,
               .rows = s.size() * s.pick(1, 4),
               .columns = s.size() * s.pick(1, 4)};
    packing.row_stride = packing.columns + s.pick(0, 2);
    packing.block_rows = s.pick(0, 1) == 0 ? 1 : s.size();
    packing.block_columns = s.pick(0, 2) == 0 ? 1 : s.size();
    const auto setting = [&] {
      return s.floats(s.pick(0, 3) == 0 ? Shape()
                                        : Shape{packing.blocks_down(), packing.blocks_across()});
    };
    const Value bytes =
        s.indices({ceil_div(packing.rows * packing.row_stride * packing.bits, 8)}, 256);
    const bool is_int8 = packing.is_signed && packing.bits == 8;
    inputs = {setting() / 64, cast(bytes, is_int8 ? DType::kInt8 : DType::kUInt8), setting()};
  }
};

Values matmul_example(Sampler& s) {
  auto [packing, inputs] = QuantizedSample(s);
  Attrs attrs = packing.to_attrs();
  const bool transposed = attrs.ints.emplace_back(s.pick(0, 1)) != 0;
  inputs.push_back(s.floats({s.pick(1, 2), s.size(), transposed ? packing.columns : packing.rows}));
  if (s.pick(0, 1) == 0) inputs.push_back(s.floats({transposed ? packing.rows : packing.columns}));
  return inputs[0].graph().apply(kQuantizedMatMul, inputs, attrs);
}

}  // namespace

Packing Packing::from(const Attrs& attrs) {
  const Shape& ints = attrs.ints;
  return {ints[0], ints[1] != 0, ints[2], ints[3], ints[4], ints[5], ints[6]};
}

Attrs Packing::to_attrs() const {
  return {.ints = {bits, int64_t{is_signed}, rows, columns, row_stride, block_rows, block_columns}};
}

const Op& kDequantize = define({
    .name = "dequantize",
    .infer = [](const Values& inputs, const Attrs& attrs) -> Types {
      return {matrix_type(inputs, attrs)};
    },
    .gradient = dequantize_gradient,
    .decompose = [](const Values& inputs, const Attrs& attrs) -> Values {
      const Packing packing = Packing::from(attrs);
      const Value codes = codes_as_floats(inputs[kCodes], packing, inputs[kScales].dtype());
      return {(codes - spread(inputs[kZeroPoints], packing)) * spread(inputs[kScales], packing)};
    },
    .example = [](Sampler& s) -> Values {
      const QuantizedSample sample(s);
      return {matrix_of(sample.inputs, sample.packing.to_attrs())};
    },
});

const Op& kQuantizedMatMul = define({
    .name = "quantized_matmul",
    .infer = infer_matmul,
    .decompose = decompose_matmul,
    .rounds_operands = true,
    .flops =
        [](const Signature& signature) {
          return product_flops(signature.outputs[0].size(),
                               signature.inputs[kQuantizedInputs].shape.back());
        },
    .example = matmul_example,
});

const Op& kQuantizedRows = define({
    .name = "quantized_rows",
    .infer = [](const Values& inputs, const Attrs& attrs) -> Types {
      const Type matrix = matrix_type(inputs, attrs);
      Dims shape = inputs.back().shape();
      shape.push_back(matrix.shape[1]);
      return {{matrix.dtype, shape}};
    },
    .decompose = [](const Values& inputs, const Attrs& attrs) -> Values {
      return {gather(matrix_of(inputs, attrs), inputs.back(), 0)};
    },
    .example =
        [](Sampler& s) {
          auto [packing, inputs] = QuantizedSample(s);
          inputs.push_back(s.indices({2, s.size()}, packing.rows));
          return inputs[0].graph().apply(kQuantizedRows, inputs, packing.to_attrs());
        },
});

Value dequantize(Value scales, Value codes, Value zero_points, const Packing& packing) {
  return codes.graph().apply(kDequantize, {scales, codes, zero_points}, packing.to_attrs())[0];
}

}  // namespace onnxtrain::ops
