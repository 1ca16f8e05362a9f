#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "base/random.h"
#include "base/thread_pool.h"
#include "onnxtrain/tensor.h"

namespace onnxtrain {
namespace {

TEST(Tensor, ViewsShareOnlyDenseMemory) {
  const std::vector<float> values{0, 1, 2, 3, 4, 5};
  EXPECT_EQ(
      Tensor::view(DType::kFloat32, {2, 3}, values.data(), {3, 1}).values<const float>().data(),
      values.data());
  const Tensor reversed = Tensor::view(DType::kFloat32, {3}, &values[5], {-2});
  EXPECT_TRUE(std::ranges::equal(reversed.values<float>(), std::vector<float>{5, 3, 1}));
}

TEST(Tensor, RefusesImpossibleShapes) {
  EXPECT_THROW(Tensor::zeros(DType::kFloat32, {-1}), Error);
  EXPECT_THROW(Tensor::zeros(DType::kFloat32, {INT64_MAX, 4}), Error);
  EXPECT_THROW(Tensor({3}, std::vector<float>{1, 2}), Error);
}

TEST(ThreadPool, RunsEachTaskOnce) {
  ThreadPool pool(5);
  for (int count = 0; count < 2000; ++count) {
    std::vector<int> runs(count % 23);
    pool.run(std::ssize(runs), [&](int64_t task, int) { ++runs[task]; });
    ASSERT_EQ(std::ranges::count(runs, 1), std::ssize(runs));
  }
}

// Dropout masks must not correlate along a row, down a column, or from one step to the next.
TEST(Random, DrawsAreUniformAndUncorrelated) {
  constexpr int kCount = 1 << 18;
  const double limit = 5 / std::sqrt(kCount);
  const auto centered = [](uint64_t step, int64_t position) {
    return (uniform_at(derive_key(7, step), position) - 0.5) * std::sqrt(12);
  };
  for (const auto& [step, lag] : {std::pair(0, 1), {0, 2}, {0, 128}, {0, 65536}, {1, 0}}) {
    double sum = 0;
    double products = 0;
    for (int64_t i = 0; i < kCount; ++i) {
      sum += centered(step, i);
      products += centered(0, i) * centered(step, i + lag);
    }
    EXPECT_NEAR(sum / kCount, 0, limit);
    EXPECT_NEAR(products / kCount, 0, limit) << "step " << step << ", lag " << lag;
  }
}

}  // namespace
}  // namespace onnxtrain
