#include "compile/program.h"

#include <algorithm>

#include "base/error.h"
#include "compile/compile.h"
#include "compile/eager.h"

namespace onnxtrain {
namespace {

constexpr size_t kMostSchedules = 8;
constexpr size_t kMostPlans = 16;

// The numbers for a traced graph on this data, if the trace is valid for it.
std::optional<Binding> bind(const Graph& graph, std::span<const Tensor> data) {
  Shape sizes;
  for (size_t i = 0; i < data.size(); ++i) {
    const Value input = graph.inputs()[i];
    if (input.dtype() != data[i].dtype() || input.rank() != data[i].rank()) return std::nullopt;
    for (int axis = 0; axis < input.rank(); ++axis) {
      if (graph.axes()->is_axis(input.dim(axis), sizes.size()))
        sizes.push_back(data[i].shape()[axis]);
    }
  }
  std::optional<Binding> binding = graph.axes()->bind(sizes);
  for (size_t i = 0; binding && i < data.size(); ++i) {
    if ((*binding)(graph.inputs()[i].shape()) != data[i].shape()) return std::nullopt;
  }
  return binding;
}

bool agrees(const Graph& graph, const std::map<size_t, Tensor>& facts) {
  return std::ranges::all_of(facts, [&](const auto& fact) {
    const auto& [index, actual] = fact;
    return index < graph.assumptions.size() &&
           std::ranges::equal(graph.assumptions[index].node().attrs.tensor.bytes(), actual.bytes());
  });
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
      if (!facts.emplace(surprise.index, surprise.actual).second) {
        fail("{} decides on a value that changes with rounding. Try another batch",
             *plan.graph().assumptions[surprise.index].node().origin);
      }
    }
  }
}

Plan& Program::plan_for(std::span<const Tensor> data, Arguments arguments, const Facts& facts) {
  const auto known = std::ranges::find_if(plans_, [&](const SizedPlan& candidate) {
    return agrees(candidate.plan.graph(), facts) &&
           std::ranges::equal(candidate.data, data, [](const auto& type, const Tensor& tensor) {
             return type.first == tensor.dtype() && type.second == tensor.shape();
           });
  });
  if (known != plans_.end()) {
    plans_.splice(plans_.begin(), plans_, known);
    return known->plan;
  }
  SizedPlan& added = plans_.emplace_front(SizedPlan{{}, make_plan(data, arguments, facts)});
  for (const Tensor& tensor : data) added.data.emplace_back(tensor.dtype(), tensor.shape());
  if (plans_.size() > kMostPlans) plans_.pop_back();
  return added.plan;
}

Plan Program::make_plan(std::span<const Tensor> data, Arguments arguments, const Facts& facts) {
  for (auto schedule = schedules_.begin(); schedule != schedules_.end(); ++schedule) {
    if (!agrees(*(*schedule)->graph, facts)) continue;
    if (const std::optional<Binding> binding = bind(*(*schedule)->graph, data)) {
      schedules_.splice(schedules_.begin(), schedules_, schedule);
      return {*schedule, *binding, backend_};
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
  return {schedules_.front(), Binding(), backend_};
}

}  // namespace onnxtrain
