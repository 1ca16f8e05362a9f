#include "base/error.h"
#include "onnx/node.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/movement.h"

// ONNX's control flow. A trace follows the branch that is taken and unrolls each loop, so the
// backward pass needs nothing special. A condition on the data becomes an assumption.
namespace onnxtrain {
namespace {

using namespace ops;

// Past this, a loop is probably endless, and unrolling it would exhaust memory.
constexpr int kMostUnrolledNodes = 500'000;
constexpr int kMostIterations = 100'000;

bool holds(const Traced& condition) {
  if (!condition.tensor) fail("its condition is not a tensor");
  return !holds_equal(require_sizes(reshape(condition.tensor, {}))[0], 0);
}

// A loop's carried values, and what each iteration adds to its stacked outputs.
class Unrolled {
 public:
  Unrolled(const OnnxNode& node, int first_input, int carried_count) : node_(node) {
    if (carried_count < 0 || carried_count > node.output_count())
      fail("it has too few outputs or inputs");
    for (int i = 0; i < carried_count; ++i) carried.push_back(node.traced(first_input + i));
    stacks_.resize(node.output_count() - carried_count);
  }

  // Runs the body on `arguments`. Its first `skipped` results are returned, and the rest kept.
  Results iterate(const Results& arguments, int skipped) {
    if (++iterations_ > kMostIterations || std::ssize(node_.graph().nodes()) > kMostUnrolledNodes) {
      fail("it runs past the limit of {} iterations or {} operations", kMostIterations,
           kMostUnrolledNodes);
    }
    Results results = node_.call("body", arguments);
    if (std::ssize(results) != skipped + node_.output_count())
      fail("its body gives {} results", results.size());
    auto next = results.begin() + skipped;
    for (Traced& value : carried) value = *next++;
    for (Values& stack : stacks_) {
      if (!stack.emplace_back(next++->tensor)) fail("a stacked output is not a tensor");
    }
    results.resize(skipped);
    return results;
  }

  // `axes` and `reversed` are for each stacked output, or empty.
  Results finish(const Shape& axes = {}, const Shape& reversed = {}) {
    Results outputs = carried;
    for (size_t i = 0; i < stacks_.size(); ++i) {
      if (i < reversed.size() && reversed[i] != 0) std::ranges::reverse(stacks_[i]);
      outputs.emplace_back(stack(stacks_[i], i < axes.size() ? axes[i] : 0));
    }
    return outputs;
  }

  // With no iterations, the stacked outputs still need types. A trial run of the body gives them.
  Results finish_empty(const Results& trial_arguments, int skipped, const Shape& axes = {}) {
    const Results initial = carried;
    if (!stacks_.empty()) iterate(trial_arguments, skipped);
    carried = initial;
    Results outputs = finish(axes);
    for (size_t i = 0; i < stacks_.size(); ++i) {
      Value& stacked = outputs[carried.size() + i].tensor;
      stacked = full_like(slice_axis(stacked, i < axes.size() ? axes[i] : 0, 0, 0), 0);
    }
    return outputs;
  }

  Results carried;

 private:
  const OnnxNode& node_;
  std::vector<Values> stacks_;
  int iterations_ = 0;
};

Results lower_loop(const OnnxNode& node) {
  Unrolled loop(node, 2, std::max(node.input_count() - 2, 0));
  const Dim limit = node.has_input(0) ? require_sizes(reshape(node.input(0), {}))[0] : INT64_MAX;
  Traced condition = node.has_input(1) ? node.input(1) : scalar(node.graph(), 1, DType::kBool);
  const auto arguments = [&](int64_t iteration) {
    Results all{sizes(node.graph(), {iteration}, {}), condition};
    all.insert(all.end(), loop.carried.begin(), loop.carried.end());
    return all;
  };
  int64_t iteration = 0;
  for (; holds_less(iteration, limit) && (!node.has_input(1) || holds(condition)); ++iteration) {
    condition = loop.iterate(arguments(iteration), 1)[0];
  }
  return iteration > 0 ? loop.finish() : loop.finish_empty(arguments(0), 1);
}

// `first` is the position of the first state among the inputs.
Results scan(const OnnxNode& node, int first, const Shape& directions) {
  const int scanned = static_cast<int>(node.integer("num_scan_inputs"));
  const int states = node.input_count() - first - scanned;
  const Shape axes = node.ints("scan_input_axes", Shape(std::max(scanned, 0), 0));
  if (scanned < 1 || std::ssize(axes) != scanned)
    fail("its scan inputs and their axes differ in number");
  Unrolled loop(node, first, states);
  std::vector<Values> slices;
  for (int i = 0; i < scanned; ++i) {
    slices.push_back(unstack(node.input(first + states + i), axes[i]));
    if (i < std::ssize(directions) && directions[i] != 0) std::ranges::reverse(slices.back());
    if (slices.back().size() != slices[0].size()) fail("its scan inputs differ in length");
  }
  Results arguments;
  for (size_t step = 0; step < slices[0].size(); ++step) {
    arguments = loop.carried;
    for (const Values& sequence : slices) arguments.emplace_back(sequence[step]);
    loop.iterate(arguments, 0);
  }
  const Shape output_axes = node.ints("scan_output_axes", Shape());
  if (!slices[0].empty())
    return loop.finish(output_axes, node.ints("scan_output_directions", Shape()));
  arguments = loop.carried;
  for (int i = 0; i < scanned; ++i) {
    const Value x = move_axis(node.input(first + states + i), axes[i], 0);
    arguments.emplace_back(
        broadcast(scalar_like(x, 0), Dims(x.shape().begin() + 1, x.shape().end())));
  }
  return loop.finish_empty(arguments, 0, output_axes);
}

// In opset 8, every input and output has a leading batch axis, and each row is scanned apart.
Results batched_scan(const OnnxNode& node) {
  if (node.has_input(0))
    fail("sequence_lens is not supported. Export the model at opset 9 or later");
  std::vector<Values> outputs(node.output_count());
  for (int64_t row = 0; holds_less(row, unsqueeze(node.input(1), -1).dim(0)); ++row) {
    Results inputs(1);
    for (int i = 1; i < node.input_count(); ++i)
      inputs.emplace_back(squeeze(slice_axis(node.input(i), 0, row, 1), {0}));
    const Results results = scan(node.with_inputs(inputs), 1, node.ints("directions", Shape()));
    for (size_t i = 0; i < outputs.size(); ++i) outputs[i].push_back(results[i].tensor);
  }
  Results stacked;
  for (const Values& rows : outputs) stacked.emplace_back(stack(rows, 0));
  return stacked;
}

Results lower_scan(const OnnxNode& node) {
  return node.opset() < 9 ? batched_scan(node)
                          : scan(node, 0, node.ints("scan_input_directions", Shape()));
}

Results lower_if(const OnnxNode& node) {
  return node.call(holds(node.input(0)) ? "then_branch" : "else_branch", {});
}

Results lower_optional_get(const OnnxNode& node) {
  if (!node.has_input(0)) fail("the optional is empty");
  return {node.traced(0)};
}

const bool kAdded = add_lowerings({
    {"If", lower_if},
    {"Loop", lower_loop},
    {"Optional",
     [](const OnnxNode& node) -> Results {
       return {node.has_input(0) ? node.traced(0) : Traced()};
     }},
    {"OptionalGetElement", lower_optional_get},
    {"OptionalHasElement",
     [](const OnnxNode& node) -> Results {
       return {scalar(node.graph(), node.has_input(0) ? 1 : 0, DType::kBool)};
     }},
    {"Scan", lower_scan},
});

}  // namespace
}  // namespace onnxtrain
