#include "ops/indexing.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/movement.h"

namespace onnxtrain::ops {
namespace {

Dims gathered_shape(Dims table, const Dims& indices, int64_t axis) {
  table.insert(table.erase(table.begin() + axis), indices.begin(), indices.end());
  return table;
}

// Calls visit(offset in the table, offset in the gathered array) for each row of `inner`.
template <class Visit>
void for_each_row(const TableSizes& sizes, const int64_t* indices, const Visit& visit) {
  for (int64_t outer = 0; outer < sizes.outer; ++outer) {
    for (int64_t i = 0; i < sizes.count; ++i) {
      visit((outer * sizes.length + indices[i]) * sizes.inner,
            (outer * sizes.count + i) * sizes.inner);
    }
  }
}

}  // namespace

TableSizes::TableSizes(const Signature& signature, const Layout& table)
    : outer(element_count(std::span(table.shape).first(signature.attrs().ints[0]))),
      length(table.shape[signature.attrs().ints[0]]),
      inner(table.strides[signature.attrs().ints[0]]),
      count(signature.inputs[1].size()) {}

const Op& kIota = define({
    .name = "iota",
    .infer = [](const Values&, const Attrs& attrs) -> Types {
      return {{DType::kInt64, attrs.dims}};
    },
    .evaluate =
        [](const Signature& signature, Buffers buffers) {
          std::iota(buffers.out<int64_t>(), buffers.out<int64_t>() + signature.dims[0], int64_t{0});
        },
    .example = [](Sampler& s) -> Values {
      const Value x = s.floats({1500});
      return {x * cast(iota(x.graph(), x.size()), x.dtype()) / 1500};
    },
});

const Op& kGather = define({
    .name = "gather",
    .infer = [](const Values& inputs, const Attrs& attrs) -> Types {
      return {
          {inputs[0].dtype(), gathered_shape(inputs[0].shape(), inputs[1].shape(), attrs.ints[0])}};
    },
    .gradient = [](const Backward& backward) -> Values {
      return {scatter_add(backward.gradient(), backward.input(1), backward.attrs().ints[0],
                          backward.input(0).shape())};
    },
    .evaluate =
        [](const Signature& signature, Buffers buffers) {
          const TableSizes sizes(signature, signature.inputs[0]);
          const size_t width = size_of(signature.inputs[0].dtype);
          for_each_row(sizes, buffers.in<int64_t>(1), [&](int64_t table, int64_t row) {
            std::memcpy(buffers.out() + row * width, buffers.in(0) + table * width,
                        sizes.inner * width);
          });
        },
    .moved_inputs = 1,
    .example = [](Sampler& s) -> Values {
      const Shape shape{3, s.size(), s.size()};
      const int64_t axis = s.pick(0, 2);
      return {gather(s.floats(shape), s.indices({2, s.size()}, shape[axis]), axis)};
    },
});

const Op& kScatterAdd = define({
    .name = "scatter_add",
    .infer = [](const Values& inputs, const Attrs& attrs) -> Types {
      require_shape(inputs[0], gathered_shape(attrs.dims, inputs[1].shape(), attrs.ints[0]),
                    "updates");
      return {{inputs[0].dtype(), attrs.dims}};
    },
    .gradient = [](const Backward& backward) -> Values {
      return {gather(backward.gradient(), backward.input(1), backward.attrs().ints[0])};
    },
    .evaluate =
        [](const Signature& signature, Buffers buffers) {
          const TableSizes sizes(signature, signature.outputs[0]);
          visit_number(signature.inputs[0].dtype, [&]<class T>(T) {
            T* y = buffers.out<T>();
            std::fill_n(y, signature.outputs[0].size(), T{0});
            for_each_row(sizes, buffers.in<int64_t>(1), [&](int64_t table, int64_t row) {
              for (int64_t i = 0; i < sizes.inner; ++i) y[table + i] += buffers.in<T>(0)[row + i];
            });
          });
        },
    .example = [](Sampler& s) -> Values {
      const Dims shape{3, s.size(), s.size()};
      const int64_t axis = s.pick(0, 2);
      const Value indices = s.indices({2, s.size()}, shape[axis].hint());
      const Value updates = s.floats(hints(gathered_shape(shape, indices.shape(), axis)));
      return {scatter_add(updates, indices, axis, shape)};
    },
});

Value iota(Graph& graph, Dim length) { return graph.apply(kIota, {}, {.dims = {length}})[0]; }

Value gather(Value table, Value indices, int64_t axis) {
  return table.graph().apply(kGather, {table, indices},
                             {.ints = {checked_axis(axis, table.rank())}})[0];
}

Value scatter_add(Value updates, Value indices, int64_t axis, Dims table_shape) {
  return updates.graph().apply(kScatterAdd, {updates, indices},
                               {.ints = {axis}, .dims = std::move(table_shape)})[0];
}

Value flat_positions(const Dims& shape, Value indices, int64_t axis) {
  const int64_t rank = std::ssize(shape);
  axis = checked_axis(axis, rank);
  if (indices.rank() != rank)
    fail("needs indices with {} axes, but got {}", rank, to_string(indices.shape()));
  const auto stride = [&](int64_t of) {
    return size_like(indices, product(std::span(shape).subspan(of + 1)));
  };
  Value others = scalar_like(indices, 0);
  for (int64_t other = 0; other < rank; ++other) {
    if (other == axis) continue;
    if (holds_less(shape[other], indices.dim(other))) {
      fail("indices {} reach outside {}", to_string(indices.shape()), to_string(shape));
    }
    Dims along(rank, 1);
    along[other] = indices.dim(other);
    others = others + reshape(iota(indices.graph(), along[other]), along) * stride(other);
  }
  return indices * stride(axis) + others;
}

Value gather_elements(Value x, Value indices, int64_t axis) {
  return gather(reshape(x, {x.size()}), flat_positions(x.shape(), indices, axis), 0);
}

}  // namespace onnxtrain::ops
