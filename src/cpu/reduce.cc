#include "ops/reduce.h"

#include <cmath>

#include "cpu/accumulate.h"
#include "cpu/kernels.h"
#include "cpu/tasks.h"
#include "ops/elementwise.h"

namespace onnxtrain::cpu {
namespace {

struct Reducer {
  float identity;
  Accumulate combine;
  float (*reduce_row)(const float* x, int64_t width);
};

// Sums over leading axes do not come here: they are fused.
Kernel prepare_reduction(const Signature& signature, ThreadPool& pool, Reducer reducer) {
  const Layout& input = signature.inputs[0];
  const Layout& output = signature.outputs[0];
  const StridedWalk walk(input.shape, input.strides, output.strides_over(input.shape));
  // Only a leading axis that is kept gives the tasks outputs of their own.
  const int64_t slabs = element_count(std::span(input.shape).first(signature.attrs().ints[0]));
  const int64_t inputs_per_slab = input.size() / slabs;
  const int64_t outputs_per_slab = output.size() / slabs;
  return {[=, tasks = Tasks(pool, slabs, input.size())](Buffers buffers, std::byte*) {
    const auto* x = buffers.in<float>(0);
    auto* y = buffers.out<float>();
    tasks.run([&](Range part, int64_t) {
      std::fill(y + part.begin * outputs_per_slab, y + part.end * outputs_per_slab,
                reducer.identity);
      walk.for_each_run(part.begin * inputs_per_slab, part.end * inputs_per_slab,
                        [&](int64_t from, int64_t to, int64_t count) {
                          if (walk.inner().to_stride != 0)
                            return reducer.combine(y + to, x + from, count);
                          const float row = reducer.reduce_row(x + from, count);
                          if (outputs_per_slab * count == inputs_per_slab) {
                            y[to] = row;
                          } else {
                            reducer.combine(y + to, &row, 1);
                          }
                        });
    });
  }};
}

Kernel prepare_sum(const Signature& signature, ThreadPool& pool) {
  return prepare_reduction(signature, pool, {0, Accumulate(ops::kAdd), row_loops().sum});
}

Kernel prepare_max(const Signature& signature, ThreadPool& pool) {
  return prepare_reduction(signature, pool,
                           {-INFINITY, Accumulate(ops::kMaximum), row_loops().greatest});
}

Kernel prepare_min(const Signature& signature, ThreadPool& pool) {
  return prepare_reduction(signature, pool,
                           {INFINITY, Accumulate(ops::kMinimum), row_loops().least});
}

Kernel prepare_product(const Signature& signature, ThreadPool& pool) {
  return prepare_reduction(signature, pool, {1, Accumulate(ops::kMul), row_loops().product});
}

// For an op of one input and one output whose rows are independent: shares out its plain loop.
Kernel prepare_by_rows(const Signature& signature, ThreadPool& pool) {
  const Layout& input = signature.inputs[0];
  const int64_t rows = signature.outputs[0].size() / signature.outputs[0].shape.back();
  const Tasks tasks(pool, rows, input.size() * 4);
  std::vector<Signature> parts(tasks.count(), signature);
  for (int64_t task = 0; task < tasks.count(); ++task) {
    for (Layout* layout : {parts[task].inputs.data(), parts[task].outputs.data()}) {
      *layout = Layout::dense(layout->dtype,
                              {part_of(rows, tasks.count(), task).size(), layout->shape.back()});
    }
  }
  return {[tasks, parts = std::move(parts), input_bytes = input.byte_size() / rows,
           output_bytes = signature.outputs[0].byte_size() / rows](Buffers buffers, std::byte*) {
    tasks.run([&](Range part, int64_t task) {
      void* from = static_cast<std::byte*>(buffers.inputs[0]) + part.begin * input_bytes;
      void* to = buffers.out() + part.begin * output_bytes;
      parts[task].node->op->evaluate(parts[task], {&from, &to});
    });
  }};
}

// All the inputs share one fork. Each task takes the same part of every input, as the kernels
// that wrote them and will read them do, so the data stays in one core's cache.
Kernel prepare_squared_norms(const Signature& signature, ThreadPool& pool) {
  constexpr int64_t kChunk = 4096;  // Short enough for a sum in float32.
  Shape sizes;
  int64_t work = 0;
  for (const Layout& input : signature.inputs) work += sizes.emplace_back(input.size());
  const Tasks tasks(pool, work, work, /*most_per_thread=*/1);
  const int64_t count = std::ssize(sizes);
  return {[=, sum_of_squares = row_loops().sum_of_squares](Buffers buffers, std::byte* scratch) {
            auto* partials = reinterpret_cast<double*>(scratch);
            tasks.run([&](Range, int64_t task) {
              for (int64_t i = 0; i < count; ++i) {
                const Range part = part_of(sizes[i], tasks.count(), task, padded_floats(1));
                double total = 0;
                for (int64_t at = part.begin; at < part.end; at += kChunk) {
                  total +=
                      sum_of_squares(buffers.in<float>(i) + at, std::min(kChunk, part.end - at));
                }
                partials[task * count + i] = total;
              }
            });
            std::fill_n(buffers.out<double>(), count, 0.0);
            for (int64_t i = 0; i < tasks.count() * count; ++i)
              buffers.out<double>()[i % count] += partials[i];
          },
          tasks.count() * count * static_cast<int64_t>(sizeof(double))};
}

const bool kAdded = add_kernels({
    {ONNXTRAIN_FOR_OP(kReduceSum), prepare_sum},
    {ONNXTRAIN_FOR_OP(kReduceMax), prepare_max},
    {ONNXTRAIN_FOR_OP(kReduceMin), prepare_min},
    {ONNXTRAIN_FOR_OP(kReduceProduct), prepare_product},
    {ONNXTRAIN_FOR_OP(kArgMax), prepare_by_rows},
    {ONNXTRAIN_FOR_OP(kTopIndices), prepare_by_rows},
    {ONNXTRAIN_FOR_OP(kSquaredNorms), prepare_squared_norms},
});

}  // namespace
}  // namespace onnxtrain::cpu
