#include "ops/indexing.h"

#include "cpu/accumulate.h"
#include "cpu/kernels.h"
#include "cpu/tasks.h"
#include "ops/elementwise.h"

namespace onnxtrain::cpu {
namespace {

Kernel prepare_gather(const Signature& signature, ThreadPool& pool) {
  const ops::TableSizes sizes(signature, signature.inputs[0]);
  const Tasks tasks(pool, sizes.outer * sizes.count, signature.outputs[0].size() * 4);
  return {[=](Buffers buffers, std::byte*) {
    tasks.run([&](Range rows, int64_t) {
      const auto* indices = buffers.in<int64_t>(1);
      const float* table =
          buffers.in<float>(0) + rows.begin / sizes.count * sizes.length * sizes.inner;
      auto* y = buffers.out<float>();
      for (int64_t row = rows.begin, i = row % sizes.count; row < rows.end; ++row) {
        if (sizes.inner == 1) {
          y[row] = table[indices[i]];
        } else {
          std::copy_n(table + indices[i] * sizes.inner, sizes.inner, y + row * sizes.inner);
        }
        if (++i == sizes.count) {
          i = 0;
          table += sizes.length * sizes.inner;
        }
      }
    });
  }};
}

// Adds the updates whose places are among those `owned`.
void add_elements(const float* updates, std::span<const int64_t> places, Range owned, float* y) {
  for (size_t i = 0; i < places.size(); ++i) {
    if (places[i] >= owned.begin && places[i] < owned.end) y[places[i]] += updates[i];
  }
}

// Each task owns some rows of the table and picks out their updates, in order.
Kernel prepare_scatter_add(const Signature& signature, ThreadPool& pool) {
  const ops::TableSizes sizes(signature, signature.outputs[0]);
  const Tasks tasks(pool, sizes.outer * sizes.length,
                    signature.outputs[0].size() + signature.inputs[0].size() * 2,
                    /*most_per_thread=*/1);
  return {[=, add = Accumulate(ops::kAdd)](Buffers buffers, std::byte*) {
    tasks.run([&](Range owned, int64_t) {
      auto* y = buffers.out<float>();
      std::fill(y + owned.begin * sizes.inner, y + owned.end * sizes.inner, 0.0F);
      for (int64_t outer = owned.begin / sizes.length; outer * sizes.length < owned.end; ++outer) {
        const float* updates = buffers.in<float>(0) + outer * sizes.count * sizes.inner;
        const std::span places(buffers.in<int64_t>(1), sizes.count);
        const int64_t first = outer * sizes.length;
        if (sizes.inner == 1) {
          add_elements(updates, places, {owned.begin - first, owned.end - first}, y + first);
          continue;
        }
        for (int64_t i = 0; i < sizes.count; ++i) {
          const int64_t row = first + places[i];
          if (row < owned.begin || row >= owned.end) continue;
          add(y + row * sizes.inner, updates + i * sizes.inner, sizes.inner);
        }
      }
    });
  }};
}

const bool kAdded = add_kernels({
    {ONNXTRAIN_FOR_OP(kGather), prepare_gather},
    {ONNXTRAIN_FOR_OP(kScatterAdd), prepare_scatter_add},
});

}  // namespace
}  // namespace onnxtrain::cpu
