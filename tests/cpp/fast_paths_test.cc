// The kernels and passes that the small examples of the op table do not reach.
#include <gtest/gtest.h>

#include "base/error.h"
#include "compile/compile.h"
#include "cpu/winograd.h"
#include "harness.h"
#include "ir/reference.h"
#include "networks.h"
#include "ops/attention.h"
#include "ops/conv.h"
#include "ops/elementwise.h"
#include "ops/fused.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/norm.h"
#include "ops/random.h"
#include "ops/reduce.h"
#include "transform/passes.h"

namespace onnxtrain::testing {
namespace {

using namespace ops;

TEST(Winograd, AllThreePassesMatchTheReference) {
  ThreadPool pool(1);
  for (int seed = 0; seed < 16; ++seed) {
    SCOPED_TRACE(seed);
    RandomCase sample(seed, DType::kFloat32, 0);
    // Many tiles share their kernels, and many channels share their patches.
    const bool deep = seed % 2 == 1;
    const int64_t side = seed % 4 < 2 ? 3 : 5;
    const auto extent = [&] {
      return deep ? sample.pick(3, 5) + 12 / side + side : sample.pick(17, 30);
    };
    const auto channels = [&] {
      return deep ? sample.pick(50, 160 - 12 * side) : sample.pick(20, 36);
    };
    const Value x = sample.floats({deep ? 1 + seed / 8 : 2, extent(), extent(), channels()});
    const Value y = convolve(sample, x, channels(),
                             {.side = side, .padding = sample.pick(side / 2 - 1, side / 2)});
    ASSERT_TRUE(cpu::prepare_winograd(dense_signature(y.node(), Binding()), pool));
    expect_matches_reference(*with_gradients(sample, y), sample.inputs, 1 + seed % 3);
  }
}

TEST(Pipelines, RandomNetworksAndTheirGradientsMatchTheReference) {
  int pipelines = 0;
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    // The larger images take several chunks for each task.
    const int64_t extent = seed % 5 == 0 ? 56 : 16;
    RandomCase exact(seed, DType::kFloat64, 0);
    const std::unique_ptr<Graph> exact_graph = random_network(exact, extent);
    const std::vector<Tensor> expected = evaluate(*exact_graph, exact.inputs);
    RandomCase single(seed, DType::kFloat32, 0);
    const std::unique_ptr<Graph> graph = random_network(single, extent);
    on_each_instruction_set([&] {
      Compiled compiled(*graph, 1 + seed % 3);
      pipelines += compiled.count(kPipeline);
      const std::vector<Tensor> actual = compiled.run(single.inputs);
      // A bias before a norm has no gradient but the rounding error of a long sum.
      for (size_t i = 0; i < expected.size(); ++i)
        EXPECT_LT(relative_error(actual[i].to(DType::kFloat64), expected[i]),
                  actual[i].rank() == 1 ? 2e-3 : 1e-4)
            << "output " << i;
    });
  }
  EXPECT_GT(pipelines, 100);
}

TEST(Products, MatchTheReferenceHoweverTheyAreBlocked) {
  struct Case {
    int64_t rows, depth, columns;
  };
  // Few rows, a deep sum, many blocks of columns, and strides that crowd the cache.
  for (const Case c :
       {Case{1, 300, 700}, Case{3, 77, 515}, Case{6, 100, 256}, Case{13, 3000, 40},
        Case{50, 800, 530}, Case{1024, 400, 16}, Case{4096, 200, 5}, Case{20, 400, 1024}}) {
    for (int layout = 0; layout < 4; ++layout) {
      SCOPED_TRACE(text("{}x{}x{}, layout {}", c.rows, c.depth, c.columns, layout));
      RandomCase sample(layout, DType::kFloat32, 0);
      const auto matrix = [&](int64_t rows, int64_t columns, bool transposed) {
        return transposed ? swap_last_axes(sample.floats({columns, rows}))
                          : sample.floats({rows, columns});
      };
      sample.graph.outputs = sample.graph.apply(
          kMatMul, {matrix(c.rows, c.depth, layout % 2 == 1),
                    matrix(c.depth, c.columns, layout > 1), sample.floats({c.columns})});
      expect_matches_reference(sample.graph, sample.inputs, 1 + layout);
    }
  }
}

TEST(Moments, KeepTheirPrecisionFarFromZero) {
  RandomCase sample(0, DType::kFloat32, 0);
  sample.graph.outputs = sample.graph.apply(kMoments, {sample.floats({30'001, 3}, 9'999, 10'001)});
  Graph exact;
  exact.outputs = exact.apply(kMoments, {exact.add_input("", {DType::kFloat64, {30'001, 3}})});
  const Tensor variance = Compiled(sample.graph).run(sample.inputs)[1].to(DType::kFloat64);
  EXPECT_LT(relative_error(variance, evaluate(exact, {sample.inputs[0].to(DType::kFloat64)})[1]),
            1e-6);
}

TEST(Recompute, KeepsOneArrayForEachNormalizedLayer) {
  constexpr int64_t kLayers = 12, kRows = 4096, kWidth = 16;
  RandomCase sample(0, DType::kFloat32, 0);
  Value x = sample.floats({kRows, kWidth});
  for (int layer = 0; layer < kLayers; ++layer) {
    const Value product = matmul(x, sample.floats({kWidth, kWidth}));
    x = silu(batch_norm(product, sample.floats({kWidth}), sample.floats({kWidth}), 1e-5).y);
  }
  const Compiled compiled(*with_gradients(sample, x));
  // Storing the norms and the activations too would take three.
  EXPECT_LT(compiled.plan().arena_bytes(), kLayers * kRows * kWidth * 4 * 3 / 2);
}

Value encoder_layer(RandomCase& sample, Value x, Value key) {
  const Dims shape = x.shape();
  const auto project = [&](Value rows) { return matmul(rows, sample.floats({12, 12}, -0.5, 0.5)); };
  const auto heads = [&] {
    return move_axis(reshape(project(x), {shape[0], shape[1], 3, 4}), 1, 2);
  };
  const Value bias = broadcast(sample.floats({2, 1, 9, 9}), {2, 3, 9, 9});
  const Value mixed =
      attention({heads(), heads(), heads(), bias, key}, {.dropout_rate = key.is(kInput) ? 0.3 : 0});
  const Value added = project(reshape(move_axis(mixed, 2, 1), shape));
  x = layer_norm(x + dropout(added, key.is(kInput) ? 0.3 : 0, key, 1), sample.floats({12}),
                 sample.floats({12}), 1e-5);
  return x + gelu(project(x));
}

TEST(DropUnusedRows, ComputesLessAndChangesNothingNotEvenTheDropout) {
  for (const int64_t token : {0, 5}) {
    RandomCase sample(0, DType::kFloat32, 0);
    const Value key =
        token == 0 ? sample.indices({}, 1000) : scalar(sample.graph, 0, DType::kInt64);
    const Value y =
        encoder_layer(sample, encoder_layer(sample, sample.floats({2, 9, 12}), key), key);
    const std::unique_ptr<Graph> cut = with_gradients(sample, slice_axis(y, 1, token, 1));
    const auto has_one_query = [](const Node& node) {
      return node.op == &kAttention && node.output().dim(1).is(1);
    };
    EXPECT_EQ(std::ranges::count_if(cut->nodes(), has_one_query), 1);

    // The traced graph itself has not been cut.
    Graph& whole = sample.graph;
    const Value total = whole.outputs.back();
    whole.outputs.pop_back();
    const Values varied(whole.inputs().begin(), whole.inputs().end() - 1);
    for (const Value gradient : differentiate(total, scalar_like(total, 1), varied)) {
      if (gradient) whole.outputs.push_back(gradient);
    }
    const std::vector<Tensor> expected = evaluate(whole, sample.inputs);
    const std::vector<Tensor> actual = Compiled(*cut).run(sample.inputs);
    ASSERT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < expected.size(); ++i)
      EXPECT_LT(relative_error(actual[i], expected[i]), 1e-4) << "output " << i;
  }
}

}  // namespace
}  // namespace onnxtrain::testing
