#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "onnx/node.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduce.h"
#include "ops/scan.h"

// ONNX ops whose output's size depends on the data. Each looks at the data while tracing, so a
// batch that selects differently is traced again.
namespace onnxtrain {
namespace {

using namespace ops;

Value index_list(Graph& graph, const Shape& indices) {
  return constant(graph, Tensor({std::ssize(indices)}, indices));
}

// The row-major positions of the elements that are not zero. Only their count is assumed.
Value true_positions(Value x) {
  const Value chosen = cast(cast(reshape(x, {x.size()}), DType::kBool), DType::kInt64);
  const Dim count = require_sizes(sum_all(chosen))[0];
  const Value places = maximum(running_sum(chosen, 0) - 1, 0);
  const Value positions = scatter_add(iota(x.graph(), x.size()) * chosen, places, 0, {x.size()});
  return slice_axis(positions, 0, 0, count);
}

Results lower_non_zero(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value positions = true_positions(x);
  Values coordinates;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Value stride = size_like(positions, product(std::span(x.shape()).subspan(axis + 1)));
    coordinates.push_back(remainder(positions / stride, size_like(positions, x.dim(axis))));
  }
  return {x.rank() > 0 ? stack(coordinates, 0) : slice_axis(unsqueeze(positions, 0), 0, 0, 0)};
}

// The input as ops with an optional axis see it: flat, if there is none.
std::pair<Value, int64_t> input_and_axis(const OnnxNode& node) {
  const Value x = node.has("axis") ? node.input(0) : reshape(node.input(0), {node.input(0).size()});
  return {x, checked_axis(node.integer("axis", 0), x.rank())};
}

Results lower_compress(const OnnxNode& node) {
  const auto [x, axis] = input_and_axis(node);
  const Value condition = reshape(node.input(1), {node.input(1).size()});
  return {gather(x, true_positions(slice_axis(condition, 0, 0, min(condition.size(), x.dim(axis)))),
                 axis)};
}

// For each row, the first row that equals it; and those first rows, in ascending order.
template <class T>
std::pair<Shape, Shape> group_equal_rows(const Tensor& matrix) {
  const int64_t width = matrix.shape()[1];
  const auto row = [&](int64_t i) {
    return std::span(reinterpret_cast<const T*>(matrix.data()) + i * width, width);
  };
  const auto before = [&](int64_t a, int64_t b) {
    return std::ranges::lexicographical_compare(
        row(a), row(b), [](T x, T y) { return x < y || (std::isnan(y) && !std::isnan(x)); });
  };
  Shape order = axis_range(0, matrix.shape()[0]);
  std::ranges::stable_sort(order, before);
  Shape first_of(order.size());
  Shape firsts;
  for (const int64_t i : order) {
    if (firsts.empty() || before(firsts.back(), i)) firsts.push_back(i);
    first_of[i] = firsts.back();
  }
  return {first_of, firsts};
}

Results lower_unique(const OnnxNode& node) {
  const auto [x, axis] = input_and_axis(node);
  const Tensor matrix = compute_known(flatten(move_axis(x, axis, 0), 1));
  auto [inverse, firsts] =
      visit_number(matrix.dtype(), [&]<class T>(T) { return group_equal_rows<T>(matrix); });
  if (!node.flag("sorted", true)) std::ranges::sort(firsts);
  Shape rank_of(inverse.size());
  for (int64_t i = 0; i < std::ssize(firsts); ++i) rank_of[firsts[i]] = i;
  Shape counts(firsts.size());
  for (int64_t& index : inverse) ++counts[index = rank_of[index]];
  Graph& graph = node.graph();
  return {gather(x, index_list(graph, firsts), axis), index_list(graph, firsts),
          index_list(graph, inverse), index_list(graph, counts)};
}

struct Box {
  std::array<float, 2> low{}, high{};

  Box(const float* numbers, bool centered) {
    for (int i = 0; i < 2; ++i) {
      low[i] = centered ? numbers[i] - numbers[i + 2] / 2 : std::min(numbers[i], numbers[i + 2]);
      high[i] = centered ? numbers[i] + numbers[i + 2] / 2 : std::max(numbers[i], numbers[i + 2]);
    }
  }

  float area() const { return (high[0] - low[0]) * (high[1] - low[1]); }

  float overlap(const Box& other) const {
    float shared = 1;
    for (int i = 0; i < 2; ++i)
      shared *= std::max(std::min(high[i], other.high[i]) - std::max(low[i], other.low[i]), 0.0F);
    return shared > 0 ? shared / (area() + other.area() - shared) : 0;
  }
};

struct Suppression {
  double most, greatest_overlap, least_score;
  bool centered;

  Shape survivors(const float* boxes, std::span<const float> scores) const {
    Shape candidates = axis_range(0, std::ssize(scores));
    std::erase_if(candidates, [&](int64_t i) { return !(scores[i] > least_score); });
    std::ranges::stable_sort(candidates, std::greater(), [&](int64_t i) { return scores[i]; });
    Shape kept;
    for (const int64_t i : candidates) {
      const auto covers = [&](int64_t j) {
        return Box(boxes + 4 * i, centered).overlap({boxes + 4 * j, centered}) > greatest_overlap;
      };
      if (static_cast<double>(kept.size()) < most && std::ranges::none_of(kept, covers))
        kept.push_back(i);
    }
    return kept;
  }
};

Results lower_non_max_suppression(const OnnxNode& node) {
  const Value scored = node.input(1);
  require_rank(scored, 3, "scores");
  require_shape(node.input(0), {scored.dim(0), scored.dim(2), 4}, "boxes");
  const auto setting = [&](int index, double fallback) {
    return node.has_input(index) ? compute_known(node.input(index)).item() : fallback;
  };
  const Suppression suppression{setting(2, 0), setting(3, 0), setting(4, -INFINITY),
                                node.flag("center_point_box")};
  const Tensor boxes = compute_known(node.input(0)).to(DType::kFloat32);
  const Tensor scores = compute_known(scored).to(DType::kFloat32);
  const int64_t classes = scores.shape()[1];
  const int64_t count = scores.shape()[2];
  Shape selected;
  for (int64_t list = 0; list < scores.shape()[0] * classes; ++list) {
    const float* image = boxes.values<const float>().data() + list / classes * count * 4;
    for (const int64_t box :
         suppression.survivors(image, scores.values<const float>().subspan(list * count, count))) {
      selected.insert(selected.end(), {list / classes, list % classes, box});
    }
  }
  return {reshape(index_list(node.graph(), selected), {std::ssize(selected) / 3, 3})};
}

const bool kAdded = add_lowerings({
    {"Compress", lower_compress},
    {"NonMaxSuppression", lower_non_max_suppression},
    {"NonZero", lower_non_zero},
    {"Unique", lower_unique},
});

}  // namespace
}  // namespace onnxtrain
