#include "compile/program.h"

#include <algorithm>

#include "base/error.h"
#include "compile/compile.h"
#include "compile/eager.h"
#include "compile/row_counts.h"
#include "ops/packing.h"

namespace onnxtrain {
namespace {

constexpr size_t kMostSchedules = 8;
constexpr size_t kMostPlans = 16;

// The numbers for a traced graph on this data, if the trace is valid for it.
std::optional<Binding> binding_for(const Graph& graph, std::span<const Tensor> data,
                                   const Shape& row_counts) {
  Shape sizes;
  for (size_t i = 0; i < data.size(); ++i) {
    const Value input = graph.inputs()[i];
    if (input.dtype() != data[i].dtype() || input.rank() != data[i].rank()) return std::nullopt;
    for (int axis = 0; axis < input.rank(); ++axis) {
      if (graph.axes()->is_axis(input.dim(axis), sizes.size()))
        sizes.push_back(data[i].shape()[axis]);
    }
  }
  sizes.insert(sizes.end(), row_counts.begin(), row_counts.end());
  std::optional<Binding> binding = graph.axes()->bind(sizes);
  for (size_t i = 0; binding && i < data.size(); ++i) {
    if ((*binding)(graph.inputs()[i].shape()) != data[i].shape()) return std::nullopt;
  }
  return binding;
}

bool agrees(const Graph& graph, const std::map<size_t, Tensor>& facts) {
  return std::ranges::all_of(facts, [&](const auto& fact) {
    const auto& [index, actual] = fact;
    if (index == ops::kRowCounts) return true;
    return index < graph.assumptions.size() &&
           std::ranges::equal(graph.assumptions[index].node().attrs.tensor.bytes(), actual.bytes());
  });
}

bool agrees(const Shape& row_counts, const std::map<size_t, Tensor>& facts) {
  const auto fact = facts.find(ops::kRowCounts);
  return fact == facts.end() ||
         std::ranges::equal(row_counts, fact->second.values<const int64_t>());
}

}  // namespace

const Plan& Program::run(std::span<const Tensor> data, Arguments arguments, Arena& arena,
                         KernelObserver* observer) {
  for (Facts facts;;) {
    Plan& plan = plan_for(data, arguments, facts);
    try {
      plan.run(arguments, arena, observer);
      return plan;
    } catch (const Surprise& surprise) {
      const bool is_new = facts.insert_or_assign(surprise.index, surprise.actual).second;
      if (!is_new && surprise.index == ops::kRowCounts) {
        plans_.pop_front();  // It is from another trace, which counts other things.
      } else if (!is_new) {
        fail("{} decides on a value that changes with rounding. Try another batch",
             *plan.graph().assumptions[surprise.index].node().origin);
      }
    }
  }
}

Plan& Program::plan_for(std::span<const Tensor> data, Arguments arguments, const Facts& facts) {
  const auto known = std::ranges::find_if(plans_, [&](const SizedPlan& candidate) {
    return agrees(candidate.plan.graph(), facts) && agrees(candidate.row_counts, facts) &&
           std::ranges::equal(candidate.data, data, [](const auto& type, const Tensor& tensor) {
             return type.first == tensor.dtype() && type.second == tensor.shape();
           });
  });
  if (known != plans_.end()) {
    plans_.splice(plans_.begin(), plans_, known);
    return known->plan;
  }
  SizedPlan& added = plans_.emplace_front(make_plan(data, arguments, facts));
  for (const Tensor& tensor : data) added.data.emplace_back(tensor.dtype(), tensor.shape());
  if (plans_.size() > kMostPlans) plans_.pop_back();
  return added.plan;
}

// `binding` has the data's sizes, but the counts of tokens that were traced.
std::optional<Program::SizedPlan> Program::plan_with_counts(
    const std::shared_ptr<const Schedule>& schedule, const Binding& binding,
    std::span<const Tensor> data, Arguments arguments, Facts& facts) {
  const Graph& graph = *schedule->graph;
  const Shape counts = count_rows(graph, binding, arguments, backend_);
  if (counts == traced_row_counts(graph)) return SizedPlan{{schedule, binding, backend_}, counts};
  facts[ops::kRowCounts] = Tensor({std::ssize(counts)}, counts);
  const std::optional<Binding> counted = binding_for(graph, data, counts);
  if (!counted) return std::nullopt;
  return SizedPlan{{schedule, *counted, backend_}, counts};
}

Program::SizedPlan Program::make_plan(std::span<const Tensor> data, Arguments arguments,
                                      Facts facts) {
  for (auto schedule = schedules_.begin(); schedule != schedules_.end(); ++schedule) {
    const Graph& graph = *(*schedule)->graph;
    if (!agrees(graph, facts)) continue;
    const std::optional<Binding> binding = binding_for(graph, data, traced_row_counts(graph));
    if (!binding) continue;
    if (auto plan = plan_with_counts(*schedule, *binding, data, arguments, facts)) {
      schedules_.splice(schedules_.begin(), schedules_, schedule);
      return *std::move(plan);
    }
  }
  EagerEvaluator evaluator(arguments, backend_);
  const Peek peek = [&](Value value, size_t index) {
    const auto fact = facts.find(index);
    const bool fits = fact != facts.end() && fact->second.dtype() == value.dtype() &&
                      fact->second.shape() == hints(value.shape());
    return fits ? fact->second : evaluator(value);
  };
  schedules_.push_front(compile(*tracer_(data, peek), backend_, options_));
  ++trace_count_;
  if (schedules_.size() > kMostSchedules) schedules_.pop_back();
  auto plan = plan_with_counts(schedules_.front(), Binding(), data, arguments, facts);
  // If a guard does not hold for the real counts, the next trace is given those.
  return plan ? *std::move(plan) : make_plan(data, arguments, facts);
}

}  // namespace onnxtrain
