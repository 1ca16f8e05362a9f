#include "ir/dim.h"

#include <gtest/gtest.h>

#include <random>

#include "base/shape.h"

namespace onnxtrain {
namespace {

TEST(Dim, EqualPolynomialsAreIdentical) {
  Axes axes;
  const Dim batch = axes.add("batch", 8);
  const Dim length = axes.add("length", 8);
  EXPECT_FALSE(identical(batch, length));
  EXPECT_TRUE(identical((batch + 1) * length, length * batch + length));
  EXPECT_TRUE(identical(floor_div(batch * length * 384, length * 64), batch * 6));
  EXPECT_TRUE(identical(floor_div(batch * (length + 1), length + 1), batch));
  EXPECT_TRUE((batch - batch).is(0));
  EXPECT_EQ(to_string(Dims{batch, 10}), "[batch=8, 10]");
}

TEST(Dim, ABranchLimitsWhatTheTraceServes) {
  Axes axes;
  const Dim length = axes.add("length", 8);
  EXPECT_TRUE(axes.bind(Shape{600}));
  EXPECT_TRUE(holds_less(length, 512));
  EXPECT_TRUE(axes.bind(Shape{511}));
  EXPECT_FALSE(axes.bind(Shape{512}));
  EXPECT_FALSE(axes.bind(Shape{0}));
  length.pin();
  EXPECT_FALSE(axes.bind(Shape{9}));
}

TEST(Dim, OverflowIsAnError) {
  EXPECT_THROW(Dim(INT64_MAX) + 1, Error);
  EXPECT_THROW(floor_div(Dim(4), Dim(0)), Error);
}

TEST(Dim, RandomExpressionsBindToTheirValues) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    std::mt19937_64 random(seed);
    const auto below = [&](size_t limit) { return static_cast<int64_t>(random() % limit); };
    Axes axes;
    const Shape sizes{1 + below(9), 1 + below(9)};
    Dims dims{axes.add("a", 3), axes.add("b", 5), 2, 3};
    Shape numbers{sizes[0], sizes[1], 2, 3};
    for (int step = 0; step < 8; ++step) {
      const int64_t i = below(dims.size());
      const int64_t j = below(dims.size());
      const int64_t positive = below(4);
      const Dims all{dims[i] + dims[j],
                     dims[i] - dims[j],
                     dims[i] * dims[positive],
                     floor_div(dims[i], dims[positive] + 1),
                     floor_div(dims[i], dims[positive]),
                     min(dims[i], dims[j]),
                     max(dims[i], dims[j])};
      const Shape values{numbers[i] + numbers[j],
                         numbers[i] - numbers[j],
                         numbers[i] * numbers[positive],
                         floor_div(numbers[i], numbers[positive] + 1),
                         floor_div(numbers[i], numbers[positive]),
                         std::min(numbers[i], numbers[j]),
                         std::max(numbers[i], numbers[j])};
      const int64_t chosen = below(all.size());
      dims.push_back(all[chosen]);
      numbers.push_back(values[chosen]);
    }
    EXPECT_EQ(axes.bind(sizes).value_or(Binding())(dims), numbers) << "seed " << seed;
  }
}

}  // namespace
}  // namespace onnxtrain
