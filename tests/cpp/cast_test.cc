#include <gtest/gtest.h>

#include "harness.h"
#include "ops/elementwise.h"

namespace onnxtrain::testing {
namespace {

TEST(Cast, ToInt64SaturatesOnEachInstructionSet) {
  using Limits = std::numeric_limits<int64_t>;
  const float nan = std::numeric_limits<float>::quiet_NaN();
  const Tensor x({9},
                 std::vector{-1.9F, 2.9F, 0x1p40F, 0x1p63F, -0x1p63F, 1e30F, -1e30F, nan, -0.5F});
  const std::vector<int64_t> expected{
      -1, 2, int64_t{1} << 40, Limits::max(), Limits::min(), Limits::max(), Limits::min(), 0, 0};
  Graph graph;
  graph.outputs = {ops::cast(graph.add_input("x", {DType::kFloat32, {9}}), DType::kInt64)};
  on_each_instruction_set([&] {
    const Tensor y = Compiled(graph).run({x})[0];
    EXPECT_TRUE(std::ranges::equal(y.values<int64_t>(), expected));
  });
}

}  // namespace
}  // namespace onnxtrain::testing
