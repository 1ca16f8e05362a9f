#include <algorithm>
#include <sstream>

#include "base/error.h"
#include "onnx/node.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/reduce.h"

// Einsum, as one matrix product for each operand after the first.
namespace onnxtrain {
namespace {

using namespace ops;

// The axes under an ellipsis get these labels, counted from the end.
constexpr std::string_view kEllipsisLabels = "0123456789!#$%&*";
static_assert(kEllipsisLabels.size() == kMaxRank);

bool has(std::string_view labels, char label) {
  return labels.find(label) != std::string_view::npos;
}

std::string those(std::string labels, const auto& condition) {
  std::erase_if(labels, std::not_fn(condition));
  return labels;
}

// A value with a label for each axis.
struct Term {
  Value value;
  std::string labels;

  Dim size_of(char label) const { return value.dim(static_cast<int64_t>(labels.find(label))); }

  Dims shape_of(const std::string& some) const {
    Dims shape;
    for (const char label : some) shape.push_back(size_of(label));
    return shape;
  }

  Value in_order(const std::string& order) const {
    Shape axes;
    for (const char label : order) axes.push_back(static_cast<int64_t>(labels.find(label)));
    return transpose(value, axes);
  }

  // Sums away the axes that nothing later needs.
  Term keeping(const std::string& needed) const {
    Shape axes;
    for (int axis = 0; axis < value.rank(); ++axis) {
      if (!has(needed, labels[axis])) axes.push_back(axis);
    }
    return {squeeze(reduce_sum(value, axes), axes),
            those(labels, [&](char label) { return has(needed, label); })};
  }
};

std::string without_ellipsis(std::string labels, int64_t axes) {
  const size_t dots = labels.find("...");
  if (dots == std::string::npos || axes < 0) return labels;
  return labels.replace(dots, 3, kEllipsisLabels.substr(kMaxRank - axes));
}

// A label that appears twice takes the diagonal.
Term take_diagonals(Term term) {
  for (size_t first = 0; first < term.labels.size();) {
    const char label = term.labels[first];
    const size_t second = term.labels.rfind(label);
    if (second == first) {
      ++first;
      continue;
    }
    const Value square = move_axis(move_axis(term.value, static_cast<int64_t>(second), -1),
                                   static_cast<int64_t>(first), -1);
    if (!holds_equal(square.dim(-1), square.dim(-2)))
      fail("the axes labelled '{}' differ in size", label);
    Dims merged(square.shape().begin(), square.shape().end() - 1);
    merged.back() = merged.back() * merged.back();
    const Value steps = iota(square.graph(), square.dim(-1));
    term = {gather(reshape(square, merged), steps * size_like(steps, square.dim(-1) + 1), -1),
            term.labels.erase(second, 1).erase(first, 1) + label};
  }
  return term;
}

Term contract(Term a, Term b, const std::string& needed) {
  a = a.keeping(needed + b.labels);
  b = b.keeping(needed + a.labels);
  const std::string batch =
      those(a.labels, [&](char label) { return has(b.labels, label) && has(needed, label); });
  const std::string summed = those(a.labels, [&](char label) { return !has(needed, label); });
  const std::string rows = those(a.labels, [&](char label) { return !has(b.labels, label); });
  const std::string columns = those(b.labels, [&](char label) { return !has(a.labels, label); });
  const Dims depth = broadcast_shapes(a.shape_of(summed), b.shape_of(summed));
  const auto as_matrices = [&](const Term& term, const std::string& own) {
    Dims full = term.shape_of(batch + own);
    full.insert(full.end(), depth.begin(), depth.end());
    Dims shape = term.shape_of(batch);
    shape.insert(shape.end(), {product(term.shape_of(own)), product(depth)});
    return reshape(broadcast(term.in_order(batch + own + summed), full), shape);
  };
  const Value left = as_matrices(a, rows);
  const Value right = swap_last_axes(as_matrices(b, columns));
  const Value y = summed.empty() ? left * right : matmul(left, right);
  Dims shape(y.shape().begin(), y.shape().end() - 2);
  for (const Dims& part : {a.shape_of(rows), b.shape_of(columns)})
    shape.insert(shape.end(), part.begin(), part.end());
  return {reshape(y, shape), batch + rows + columns};
}

Results lower_einsum(const OnnxNode& node) {
  std::string equation = node.string("equation");
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  std::vector<Term> terms;
  std::string all;
  std::istringstream operands(equation.substr(0, arrow) + ",");
  for (std::string labels; std::getline(operands, labels, ',');) {
    const Value x = node.input(static_cast<int>(terms.size()));
    labels = without_ellipsis(labels, x.rank() + 3 - std::ssize(labels));
    if (std::ssize(labels) != x.rank())
      fail("'{}' does not fit the operand {}", equation, to_string(x.shape()));
    all += labels;
    terms.push_back(take_diagonals({x, labels}));
  }
  const int64_t hidden =
      std::ssize(those(std::string(kEllipsisLabels), [&](char label) { return has(all, label); }));
  std::string single = those(all, [&](char label) {
    return !has(kEllipsisLabels, label) && std::ranges::count(all, label) == 1;
  });
  std::ranges::sort(single);
  const std::string output = without_ellipsis(
      arrow == std::string::npos ? "..." + single : equation.substr(arrow + 2), hidden);
  if (std::ssize(terms) != node.input_count() ||
      !std::ranges::all_of(output, [&](char label) { return has(all, label); })) {
    fail("the equation '{}' does not fit its operands", equation);
  }
  Term result = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) {
    std::string needed = output;
    for (size_t later = i + 1; later < terms.size(); ++later) needed += terms[later].labels;
    result = contract(result, terms[i], needed);
  }
  return {result.keeping(output).in_order(output)};
}

const bool kAdded = add_lowerings({{"Einsum", lower_einsum}});

}  // namespace
}  // namespace onnxtrain
