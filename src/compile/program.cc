#include "compile/program.h"

#include <algorithm>

#include "base/error.h"
#include "compile/compile.h"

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

}  // namespace

Plan& Program::plan_for(std::span<const Tensor> data) {
  const auto known = std::ranges::find_if(plans_, [&](const SizedPlan& candidate) {
    return std::ranges::equal(candidate.data, data, [](const auto& type, const Tensor& tensor) {
      return type.first == tensor.dtype() && type.second == tensor.shape();
    });
  });
  if (known != plans_.end()) {
    plans_.splice(plans_.begin(), plans_, known);
    return known->plan;
  }
  SizedPlan& added = plans_.emplace_front(SizedPlan{{}, make_plan(data)});
  for (const Tensor& tensor : data) added.data.emplace_back(tensor.dtype(), tensor.shape());
  if (plans_.size() > kMostPlans) plans_.pop_back();
  return added.plan;
}

Plan Program::make_plan(std::span<const Tensor> data) {
  for (auto schedule = schedules_.begin(); schedule != schedules_.end(); ++schedule) {
    if (const std::optional<Binding> binding = bind(*(*schedule)->graph, data)) {
      schedules_.splice(schedules_.begin(), schedules_, schedule);
      return {*schedule, *binding, backend_};
    }
  }
  schedules_.push_front(compile(*tracer_(data), backend_));
  ++trace_count_;
  if (schedules_.size() > kMostSchedules) schedules_.pop_back();
  return {schedules_.front(), Binding(), backend_};
}

}  // namespace onnxtrain
