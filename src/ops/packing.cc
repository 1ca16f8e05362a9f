#include "ops/packing.h"

#include <algorithm>

#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"

namespace onnxtrain::ops {
namespace {

void find_places(const Signature& signature, Buffers buffers) {
  const auto count = [&](size_t i) -> int64_t {
    return std::count(buffers.in<bool>(i), buffers.in<bool>(i) + signature.inputs[i].size(), true);
  };
  for (size_t i = 0; i < signature.inputs.size(); ++i) {
    if (count(i) != signature.dims[i]) {
      Shape counts;
      for (size_t j = 0; j < signature.inputs.size(); ++j) counts.push_back(count(j));
      throw Surprise(kRowCounts, Tensor({std::ssize(counts)}, counts));
    }
    auto* next = buffers.out<int64_t>(i);
    for (int64_t place = 0, size = signature.inputs[i].size(); place < size; ++place) {
      if (buffers.in<bool>(i)[place]) *next++ = place;
    }
  }
}

struct Run {
  int64_t begin = std::numeric_limits<int64_t>::max();
  int64_t end = 0;

  void include(int64_t place) {
    begin = std::min(begin, place);
    end = std::max(end, place + 1);
  }
};

// Where all the keys have one finite bias, however low, all of them are seen.
template <class T>
void include_seen(const T* bias, int64_t keys, Run& run) {
  const T top = *std::max_element(bias, bias + keys);
  const auto is_seen = [=](T x) {
    return x != -std::numeric_limits<T>::infinity() && !(top - x >= kLeastHidingBias);
  };
  const int64_t first = std::find_if(bias, bias + keys, is_seen) - bias;
  if (first == keys) return;
  int64_t last = keys - 1;
  while (!is_seen(bias[last])) --last;
  run.include(first);
  run.include(last);
}

void include_seen(const Signature& signature, Buffers buffers, int64_t row, int64_t query,
                  Run& run) {
  const int64_t keys = signature.outputs[0].shape[1];
  for (size_t i = 1; i < signature.inputs.size() && run.end - run.begin < keys; ++i) {
    const Layout& bias = signature.inputs[i];
    const int64_t first =
        row % bias.shape[0] * bias.strides[0] + query % bias.shape[2] * bias.strides[2];
    visit_float(bias.dtype, [&]<class T>(T) {
      for (int64_t head = 0; head < bias.shape[1]; ++head)
        include_seen(buffers.in<T>(i) + first + head * bias.strides[1], keys, run);
    });
  }
}

Run seen_run(const Signature& signature, Buffers buffers, int64_t row) {
  const bool are_queries = signature.attrs().ints[0] != 0;
  const int64_t queries = signature.inputs[0].shape[1];
  Run run;
  for (int64_t query = 0; query < queries; ++query) {
    if (!buffers.in<bool>(0)[row * queries + query]) continue;
    are_queries ? run.include(query) : include_seen(signature, buffers, row, query, run);
  }
  if (!are_queries || run.end == 0) return run;
  for (Run done{run.begin, run.begin}; done.begin > run.begin || done.end < run.end;)
    include_seen(signature, buffers, row, done.end < run.end ? done.end++ : --done.begin, run);
  return run;
}

Value apply_seen_keys(Value queries, const Values& biases, bool are_queries) {
  Values inputs{queries};
  for (const Value bias : biases) inputs.push_back(with_rank(bias, 4));
  return queries.graph().apply(kSeenKeys, inputs, {.ints = {int64_t{are_queries}}})[0];
}

// The order that puts the axes of the tokens first, and how many those are.
std::pair<Shape, int> tokens_first(int rank, TokenAxes axes) {
  Shape order{axes.batch, axes.length};
  std::erase(order, TokenAxes::kNone);
  const int count = static_cast<int>(order.size());
  for (int axis = 0; axis < rank; ++axis) {
    if (axis != axes.batch && axis != axes.length) order.push_back(axis);
  }
  return {order, count};
}

Dims merged(Dims shape, int leading) {
  shape[leading - 1] = product(std::span(shape).first(leading));
  return {shape.begin() + leading - 1, shape.end()};
}

}  // namespace

const Op& kPlacesWhere = define({
    .name = "places_where",
    .infer =
        [](const Values&, const Attrs& attrs) {
          Types types;
          for (const Dim count : attrs.dims) types.push_back({DType::kInt64, {count}});
          return types;
        },
    .evaluate = find_places,
    .example =
        [](Sampler& s) {
          const int64_t count = s.size();
          const Value shifted = s.indices({}, 3);
          const Value thirds = remainder(iota(shifted.graph(), 3 * count) + shifted, 3);
          return places_where({equal(thirds, 0), less(0, thirds)}, {count, 2 * count});
        },
});

const Op& kSeenKeys = define({
    .name = "seen_keys",
    .infer = [](const Values& inputs, const Attrs&) -> Types {
      require_float(inputs[1]);
      return {{DType::kBool, {inputs[0].dim(0), inputs[1].dim(3)}}};
    },
    .evaluate =
        [](const Signature& signature, Buffers buffers) {
          const Shape& shape = signature.outputs[0].shape;
          for (int64_t row = 0; row < shape[0]; ++row) {
            const Run run = seen_run(signature, buffers, row);
            for (int64_t key = 0; key < shape[1]; ++key)
              buffers.out<bool>()[row * shape[1] + key] = key >= run.begin && key < run.end;
          }
        },
    .example = [](Sampler& s) -> Values {
      const int64_t length = s.size();
      const Value tokens = equal(s.indices({2, length}, 4), 0);
      const Value hidden = less(0, s.indices({2, 1, length, length}, 4));
      const Value bias = cast(hidden, DType::kFloat32) * -kLeastHidingBias;
      return {seen_keys(tokens, bias), with_seen_tokens(tokens, {bias})};
    },
});

Values places_where(const Values& masks, Dims counts) {
  return masks[0].graph().apply(kPlacesWhere, masks, {.dims = std::move(counts)});
}

Value seen_keys(Value queries, Value bias) { return apply_seen_keys(queries, {bias}, false); }

Value with_seen_tokens(Value tokens, const Values& biases) {
  return apply_seen_keys(tokens, biases, true);
}

Value pack(Value x, TokenAxes axes, Value places) {
  const auto [order, leading] = tokens_first(x.rank(), axes);
  x = transpose(x, order);
  const Value rows = gather(reshape(x, merged(x.shape(), leading)), places, 0);
  return transpose(with_rank(rows, x.rank()), inverse_order(order));
}

Value unpack(Value packed, TokenAxes axes, Value places, const Dims& shape) {
  const auto [order, leading] = tokens_first(packed.rank(), axes);
  packed = transpose(packed, order);
  const Dims whole = permute(shape, order);
  const Value rows = reshape(packed, merged(packed.shape(), leading));
  return transpose(reshape(scatter_add(rows, places, 0, merged(whole, leading)), whole),
                   inverse_order(order));
}

}  // namespace onnxtrain::ops
