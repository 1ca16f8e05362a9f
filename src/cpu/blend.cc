#include "ops/blend.h"

#include "cpu/kernels.h"
#include "cpu/simd/taps.h"
#include "cpu/tasks.h"
#include "ops/indexing.h"

namespace onnxtrain::cpu {
namespace {

// `outer` tables of [length, inner], each blended into [rows, inner].
struct Blending : ops::TableSizes {
  int64_t taps, rows;
  const TapLoops* loops = &tap_loops();

  Blending(const Signature& signature, const Layout& table)
      : TableSizes(signature, table), taps(signature.inputs[1].shape[0]), rows(count / taps) {}

  int64_t work() const { return outer * count * (inner + 4); }
  BlendRows part(Buffers buffers, Range range) const {
    return {buffers.in<int64_t>(1), taps, rows, inner, range.begin, range.end};
  }
};

// Calls visit(block, range within it) for the blocks of `size` that a range crosses.
template <class Visit>
void for_each_block(Range range, int64_t size, const Visit& visit) {
  for (int64_t block = range.begin / size; block * size < range.end; ++block) {
    visit(block, Range{std::max<int64_t>(range.begin - block * size, 0),
                       std::min(range.end - block * size, size)});
  }
}

Kernel prepare_blend(const Signature& signature, ThreadPool& pool) {
  const Blending b(signature, signature.inputs[0]);
  return {[b, tasks = Tasks(pool, b.outer * b.rows, b.work())](Buffers buffers, std::byte*) {
    tasks.run([&](Range owned, int64_t) {
      for_each_block(owned, b.rows, [&](int64_t outer, Range rows) {
        b.loops->blend(b.part(buffers, rows), buffers.in<float>(0) + outer * b.length * b.inner,
                       buffers.in<float>(2), buffers.out<float>() + outer * b.rows * b.inner);
      });
    });
  }};
}

// Each task owns some rows of the tables and picks out their taps, in order.
Kernel prepare_table_grad(const Signature& signature, ThreadPool& pool) {
  const Blending b(signature, signature.outputs[0]);
  const Tasks tasks(pool, b.outer * b.length, b.work(), /*most_per_thread=*/1);
  return {[=](Buffers buffers, std::byte*) {
    tasks.run([&](Range owned, int64_t) {
      for_each_block(owned, b.length, [&](int64_t outer, Range places) {
        float* table = buffers.out<float>() + outer * b.length * b.inner;
        std::fill(table + places.begin * b.inner, table + places.end * b.inner, 0.0F);
        b.loops->spread(b.part(buffers, {0, b.rows}),
                        buffers.in<float>(0) + outer * b.rows * b.inner, buffers.in<float>(2),
                        places.begin, places.end, table);
      });
    });
  }};
}

Kernel prepare_weight_grad(const Signature& signature, ThreadPool& pool) {
  const Blending b(signature, signature.inputs[0]);
  return {[b, tasks = Tasks(pool, b.rows, b.work())](Buffers buffers, std::byte*) {
    tasks.run([&](Range rows, int64_t) {
      auto* weights = buffers.out<float>();
      for (int64_t tap = 0; tap < b.taps; ++tap)
        std::fill_n(weights + tap * b.rows + rows.begin, rows.size(), 0.0F);
      for (int64_t outer = 0; outer < b.outer; ++outer) {
        b.loops->correlate(b.part(buffers, rows), buffers.in<float>(0) + outer * b.length * b.inner,
                           buffers.in<float>(2) + outer * b.rows * b.inner, weights);
      }
    });
  }};
}

const bool kAdded = add_kernels({
    {ONNXTRAIN_FOR_OP(kBlend), prepare_blend},
    {ONNXTRAIN_FOR_OP(kBlendTableGrad), prepare_table_grad},
    {ONNXTRAIN_FOR_OP(kBlendWeightGrad), prepare_weight_grad},
});

}  // namespace
}  // namespace onnxtrain::cpu
