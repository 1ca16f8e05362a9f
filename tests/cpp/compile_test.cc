#include "compile/compile.h"

#include <gtest/gtest.h>

#include "compile/program.h"
#include "cpu/cpu_backend.h"
#include "harness.h"
#include "ir/reference.h"
#include "ops/attention.h"
#include "ops/elementwise.h"
#include "ops/fused.h"
#include "ops/indexing.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/norm.h"
#include "ops/random.h"
#include "ops/reduce.h"
#include "ops/softmax.h"
#include "runtime/arena_layout.h"
#include "transform/passes.h"

namespace onnxtrain::testing {
namespace {

using namespace ops;

// One more [n, n] value from earlier ones.
Value random_step(RandomCase& sample, const Values& values, Value key) {
  const auto any = [&] {
    return values[sample.pick(std::max<int64_t>(std::ssize(values) - 5, 0),
                              std::ssize(values) - 1)];
  };
  const Value a = any();
  const Value b = any();
  const int64_t axis = sample.pick(0, 1);
  switch (sample.pick(0, 11)) {
    case 0:
      return a + b;
    case 1:
      return tanh(a) * b;
    case 2:
      return swap_last_axes(a);
    case 3:
      return a - reduce_mean(b, {axis});
    case 4:
      return tanh(matmul(a, b) / size_like(a, a.dim(0)));
    case 5:
      return softmax(a) + b;
    case 6:
      return broadcast(slice_axis(a, axis, 1, 1), a.shape());
    case 7:
      return dropout(a, 0.25, key, sample.pick(0, 3));
    case 8:
      return slice_axis(concat({a, b}, axis), axis, 1, a.dim(axis));
    case 9:
      return a * sigmoid(reduce_mean(b, {0, 1}));
    case 10:
      return where(less(values[0], 0), a, b);
    default:
      return reshape(gelu(reshape(a, {a.size()})), a.shape());
  }
}

TEST(Compile, RandomGraphsAndTheirGradientsMatchTheReference) {
  for (int seed = 0; seed < 150; ++seed) {
    RandomCase sample(seed, DType::kFloat32, seed % 10 == 0 ? 170 : 23);
    const Shape shape(2, sample.size());
    Values values{sample.floats(shape), sample.floats(shape)};
    const Value key = sample.indices({}, 100);
    while (values.size() < 25) values.push_back(random_step(sample, values, key));
    sample.graph.outputs = {sum_all(values.back()), values[sample.pick(2, 23)], values.back()};
    const std::unique_ptr<Graph> graph = prepare_for_gradient(sample.graph);
    const Value total = graph->outputs[0];
    graph->outputs.erase(graph->outputs.begin());
    for (const Value gradient :
         differentiate(total, scalar_like(total, 1), {graph->inputs()[0], graph->inputs()[1]})) {
      if (gradient) graph->outputs.push_back(gradient);
    }
    const std::vector<Tensor> expected = evaluate(*graph, sample.inputs);
    const std::vector<Tensor> actual = Compiled(*graph, 1 + seed % 3).run(sample.inputs);
    for (size_t i = 0; i < expected.size(); ++i) {
      ASSERT_LT(relative_error(actual[i], expected[i]), 1e-4)
          << "seed " << seed << ", output " << i << "\n"
          << to_string(*graph);
    }
  }
}

TEST(Compile, AChainIsOneKernelAndReusesItsInput) {
  RandomCase sample(0, DType::kFloat32, 0);
  const Value product = matmul(sample.floats({256, 8}), sample.floats({8, 256}));
  const Value chain = relu(product * 2 + sample.floats({256}));
  sample.graph.outputs = {chain, reduce_sum(chain, {0})};
  const Compiled compiled(sample.graph);
  EXPECT_EQ(compiled.count(kFused), 1);
  EXPECT_EQ(compiled.count(kReduceSum), 0);
  EXPECT_LT(compiled.plan().arena_bytes(), 2 * 256 * 256 * 4);
}

TEST(Compile, RecognizesCompositesThatAreSpelledOut) {
  RandomCase sample(0, DType::kFloat32, 0);
  const Value x = matmul(sample.floats({5, 7}), sample.floats({7, 9})) + sample.floats({9});
  const Value centered = x - reduce_mean(x, {-1});
  const Value normalized = centered / sqrt(reduce_mean(pow(centered, 2), {-1}) + 1e-5);
  const Value y = normalized * sample.floats({9}) + sample.floats({9});
  sample.graph.outputs = {y * (erf(y / 1.4142135381698608) + 1) * 0.5};
  const std::unique_ptr<Graph> graph = recognize(sample.graph);
  const Value result = graph->outputs[0];
  ASSERT_TRUE(result.is(kGelu));
  ASSERT_TRUE(result.operand(0).is(kLayerNorm));
  EXPECT_TRUE(result.operand(0).operand(0).is(kMatMul));
  EXPECT_LT(relative_error(Compiled(*graph).run(sample.inputs)[0],
                           evaluate(sample.graph, sample.inputs)[0]),
            1e-5);
}

TEST(Compile, RecognizesLlamasNormAndActivation) {
  RandomCase sample(0, DType::kFloat32, 0);
  const Value x = sample.floats({5, 9});
  const Value y = sample.floats({9}) * (x * (1 / sqrt(reduce_mean(pow(x, 2), {-1}) + 1e-5)));
  sample.graph.outputs = {y * sigmoid(y)};
  const std::unique_ptr<Graph> graph = recognize(sample.graph);
  ASSERT_TRUE(graph->outputs[0].is(kSilu));
  EXPECT_TRUE(graph->outputs[0].operand(0).is(kRmsNorm));
  EXPECT_LT(relative_error(Compiled(*graph).run(sample.inputs)[0],
                           evaluate(sample.graph, sample.inputs)[0]),
            1e-5);
}

TEST(Compile, RecognizesAttentionAsEitherExporterSpellsIt) {
  for (const bool dynamo : {false, true}) {
    RandomCase sample(0, DType::kFloat32, 0);
    const auto heads = [&](int64_t length) {
      return move_axis(sample.floats({2, length, 3, 8}), 1, 2);
    };
    const Value queries = heads(70);
    const Value keys = heads(21);
    const Value merged_keys = swap_last_axes(reshape(keys, {6, 21, 8}));
    const Value scores = dynamo ? matmul(queries * 0.5, reshape(merged_keys, {2, 3, 8, 21}) * 0.5)
                                : matmul(queries, swap_last_axes(keys)) / 4;
    const Value p = softmax(sample.floats({2, 1, 1, 21}) + scores);
    const Value dropped = dropout(where(is_nan(p), 0, p), 0.25, sample.indices({}, 1000), 3);
    sample.graph.outputs = {matmul(dropped, heads(21))};
    Compiled compiled(*recognize(sample.graph));
    EXPECT_EQ(compiled.count(kAttention), 1);
    EXPECT_EQ(compiled.count(kFused), 0);
    EXPECT_EQ(compiled.count(kCopy), 1) << "only the result's";
    EXPECT_LT(
        relative_error(compiled.run(sample.inputs)[0], evaluate(sample.graph, sample.inputs)[0]),
        1e-5);
  }
}

TEST(Compile, StateChangesOnlyInACommit) {
  Graph graph;
  const Value state = graph.add_input("state", {DType::kFloat32, {2}});
  const Value step = graph.add_input("step", {DType::kFloat32});
  graph.commit_flag = is_finite(step);
  graph.phase = Phase::kCommit;
  graph.updates = {{state, state + step}};
  Compiled compiled(graph);
  const Tensor values({2}, std::vector{1.0F, 2.0F});
  compiled.run({values, Tensor({}, std::vector{std::nanf("")})});
  EXPECT_FALSE(compiled.committed());
  EXPECT_EQ(values.item(1), 2);
  compiled.run({values, Tensor({}, std::vector{5.0F})});
  EXPECT_TRUE(compiled.committed());
  EXPECT_EQ(values.item(1), 7);
}

TEST(Compile, ADeepGraphNeedsNoDeepStack) {
  RandomCase sample(0, DType::kFloat64, 0);
  const Value x = sample.floats({3});
  Value y = x;
  for (int i = 0; i < 50'000; ++i) y = y * 1.00001;
  const Value total = sum_all(y);
  sample.graph.outputs = differentiate(total, scalar_like(total, 1), {x});
  EXPECT_NEAR(Compiled(sample.graph).run(sample.inputs)[0].item(), std::pow(1.00001, 50'000), 1e-9);
}

TEST(Program, TracesAgainOnlyWhenAGuardFails) {
  const std::unique_ptr<Backend> backend = cpu::make_backend(1);
  Program program(
      [](std::span<const Tensor> data, const Peek&) {
        auto graph = std::make_unique<Graph>();
        const Value x =
            graph->add_input("x", {DType::kFloat32, {graph->axes()->add("n", data[0].size())}});
        const Value counted = x + cast(iota(*graph, x.dim(0)), x.dtype());
        graph->outputs = {holds_less(x.dim(0), 100) ? reduce_mean(counted, {0})
                                                    : reduce_sum(counted, {0})};
        return graph;
      },
      *backend);
  Arena arena(*backend);
  const auto run = [&](int64_t length) {
    const Tensor x = Tensor::zeros(DType::kFloat32, {length});
    return program.run({&x, 1}, std::vector<void*>{x.data()}, arena).output(0).item();
  };
  for (int length = 1; length < 100; ++length) EXPECT_EQ(run(length), (length - 1) / 2.0);
  EXPECT_EQ(program.trace_count(), 1);
  EXPECT_EQ(run(100), 4950);
  EXPECT_EQ(run(3), 1);
  EXPECT_EQ(program.trace_count(), 2);
}

TEST(ArenaLayout, LiveBlocksNeverOverlapAndGapsAreReused) {
  RandomCase random(0, DType::kFloat32, 0);
  ArenaLayout layout;
  std::map<int64_t, int64_t> live;
  for (int step = 0; step < 5000; ++step) {
    if (live.size() > 20) {
      const auto block = std::next(live.begin(), random.pick(0, 20));
      layout.give_back(block->first, block->second);
      live.erase(block);
    }
    const int64_t bytes = random.pick(1, 1000);
    ASSERT_TRUE(live.emplace(layout.take(bytes), bytes).second);
    int64_t end = 0;
    for (const auto& [offset, size] : live) ASSERT_LE(std::exchange(end, offset + size), offset);
    ASSERT_LE(end, layout.peak());
  }
  EXPECT_LT(layout.peak(), 30 * 1000);
}

}  // namespace
}  // namespace onnxtrain::testing
