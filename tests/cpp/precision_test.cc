// The kernels of mixed precision, on each instruction set.
#include <gtest/gtest.h>

#include "ir/reference.h"
#include "networks.h"
#include "ops/elementwise.h"
#include "ops/fused.h"
#include "ops/matmul.h"
#include "ops/movement.h"

namespace onnxtrain::testing {
namespace {

using namespace ops;

class Half : public ::testing::TestWithParam<Precision> {
 protected:
  static DType dtype() {
    return GetParam() == Precision::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
  }
  // The greatest relative error of one rounding.
  static double unit() { return GetParam() == Precision::kFloat16 ? 0x1p-11 : 0x1p-8; }

  static std::vector<Tensor> rounded(std::vector<Tensor> tensors, size_t count) {
    for (Tensor& tensor : std::span(tensors).first(count)) {
      if (tensor.dtype() == DType::kFloat32) tensor = tensor.to(dtype()).to(DType::kFloat32);
    }
    return tensors;
  }

  // Gives how many arrays were held in 16 bits.
  static int expect_near(const Graph& graph, const std::vector<Tensor>& inputs,
                         const std::vector<Tensor>& expected, int threads, double tolerance) {
    int halves = 0;
    const auto check = [&] {
      Compiled compiled(graph, threads, {.precision = GetParam()});
      const std::vector<Tensor> actual = compiled.run(inputs);
      for (size_t i = 0; i < expected.size(); ++i)
        EXPECT_LT(relative_error(actual[i], expected[i]), tolerance) << "output " << i;
      halves = 0;
      for (const Node& node : compiled.graph().nodes()) {
        if (node.op->view == nullptr)
          halves += static_cast<int>(std::ranges::count(node.types, dtype(), &Type::dtype));
      }
    };
    check();  // With the bfloat16 dot product, if the processor has it.
    on_each_instruction_set(check);
    return halves;
  }
};

// As it is, transposed, or with neither axis contiguous.
Value matrix(RandomCase& sample, int64_t rows, int64_t columns) {
  switch (sample.pick(0, 4)) {
    case 0:
      return squeeze(slice_axis(sample.floats({rows, columns, 2}), 2, 1, 1), {2});
    case 1:
    case 2:
      return swap_last_axes(sample.floats({columns, rows}));
    default:
      return sample.floats({rows, columns});
  }
}

TEST_P(Half, AProductIsThatOfItsRoundedOperands) {
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    RandomCase sample(seed, DType::kFloat32, 0);
    const bool deep = seed % 5 == 0;
    const int64_t depth = deep ? sample.pick(700, 3500) : sample.pick(1, 150);
    const int64_t columns = sample.pick(1, deep ? 70 : 300);
    const Value a = matrix(sample, sample.pick(5, deep ? 30 : 130), depth);
    const Value b = matrix(sample, depth, columns);
    sample.graph.outputs = sample.graph.apply(kMatMul, {a, b, sample.floats({columns})});
    expect_near(sample.graph, sample.inputs, evaluate(sample.graph, rounded(sample.inputs, 2)),
                1 + seed % 3, 2e-5);
  }
}

TEST_P(Half, ProductsWriteAndRead16Bits) {
  for (int seed = 0; seed < 16; ++seed) {
    SCOPED_TRACE(seed);
    RandomCase sample(seed, DType::kFloat32, 0);
    const int64_t rows = sample.pick(129, 150);
    const int64_t columns = sample.pick(129, 150);
    const int64_t depth = seed < 2 ? 1601 : sample.pick(1, 40);
    Value inner = matmul(matrix(sample, rows, depth), matrix(sample, depth, columns));
    if (seed % 2 == 0) inner = swap_last_axes(inner);
    sample.graph.outputs = {matmul(inner, matrix(sample, inner.dim(1).hint(), sample.pick(1, 70))),
                            matmul(matrix(sample, sample.pick(1, 70), inner.dim(0).hint()), inner)};
    const std::vector<Tensor> inputs = rounded(sample.inputs, 4);
    EXPECT_EQ(
        expect_near(sample.graph, inputs, evaluate(sample.graph, inputs), 1 + seed % 3, unit()), 1);
  }
}

TEST_P(Half, EachOpOfProductsIsNearItsReference) {
  for (const Op& op : op_table()) {
    for (int seed = 0; op.rounds_operands && op.example != nullptr && seed < 12; ++seed) {
      SCOPED_TRACE(std::string(op.name) + " " + std::to_string(seed));
      RandomCase sample(seed, DType::kFloat32, 24);
      sample.graph.outputs = op.example(sample);
      const std::vector<Tensor> inputs = rounded(sample.inputs, sample.inputs.size());
      // A convolution rounds nothing but its inputs.
      const double tolerance = op.name.starts_with("conv") ? 2e-5 : 8 * unit();
      expect_near(sample.graph, inputs, evaluate(sample.graph, inputs), 1 + seed % 3, tolerance);
    }
  }
}

TEST_P(Half, RandomNetworksHoldImagesIn16Bits) {
  int halves = 0;
  for (int seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    RandomCase sample(seed, DType::kFloat32, 0);
    const std::unique_ptr<Graph> graph = random_network(sample, seed % 4 == 0 ? 56 : 28);
    // A bias before a norm has a gradient of zero, and so only the noise of the sum.
    std::erase_if(graph->outputs, [](Value output) { return output.rank() == 1; });
    halves += expect_near(*graph, sample.inputs, Compiled(*graph).run(sample.inputs), 1 + seed % 3,
                          16 * unit());
  }
  EXPECT_GT(halves, 24);
}

TEST_P(Half, TheOpAfterAConvolutionSavesItsResultIn16Bits) {
  RandomCase sample(0, DType::kFloat32, 0);
  const WindowShape shape{.side = 3, .padding = 1};
  const Value inner = convolve(sample, sample.floats({2, 20, 20, 32}), 32, shape);
  const auto graph = with_gradients(sample, convolve(sample, silu(inner), 32, shape));
  EXPECT_EQ(Compiled(*graph, 2, {.precision = GetParam()}).count(kFused),
            Compiled(*graph).count(kFused));
  EXPECT_EQ(expect_near(*graph, sample.inputs, evaluate(*graph, sample.inputs), 2, 2 * unit()), 1);
}

TEST_P(Half, AnOperandBeyondTheRangeBecomesInfinite) {
  RandomCase sample(0, DType::kFloat32, 0);
  sample.graph.outputs = {matmul(sample.floats({8, 5}, 1, 2), sample.floats({5, 3}, 1, 2))};
  sample.inputs[0].values<float>()[0] = GetParam() == Precision::kFloat16 ? 65520 : 3.4e38F;
  sample.inputs[0].values<float>()[5] = std::numeric_limits<float>::quiet_NaN();
  const std::vector<Tensor> expected = evaluate(sample.graph, rounded(sample.inputs, 2));
  ASSERT_TRUE(std::isinf(expected[0].item(0)));
  expect_near(sample.graph, sample.inputs, expected, 1, 2e-5);
}

INSTANTIATE_TEST_SUITE_P(Both, Half, ::testing::Values(Precision::kBFloat16, Precision::kFloat16));

}  // namespace
}  // namespace onnxtrain::testing
