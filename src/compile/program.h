#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <span>

#include "onnxtrain/step_options.h"
#include "runtime/plan.h"

namespace onnxtrain {

// One kind of step, for data of any shape. It traces when no earlier trace's guards and assumptions
// hold, plans when the sizes are new, and otherwise only compares shapes. Both caches are bounded.
class Program {
 public:
  // Builds the step for data like this. The data must be the graph's first inputs, and each named
  // axis must be the size of one of their axes. `peek` is for the graph that it traces into.
  using Tracer =
      std::function<std::unique_ptr<Graph>(std::span<const Tensor> data, const Peek& peek)>;
  // The first element of each of the graph's inputs.
  using Arguments = std::span<void* const>;

  Program(Tracer tracer, Backend& backend, StepOptions options = {})
      : tracer_(std::move(tracer)), backend_(backend), options_(std::move(options)) {}

  const Plan& run(std::span<const Tensor> data, Arguments arguments, Arena& arena,
                  KernelObserver* observer = nullptr);
  void prepare(std::span<const Tensor> data, Arguments arguments) { plan_for(data, arguments, {}); }

  // The plan of the last call. It lasts until the next.
  const Plan& latest() const { return plans_.front().plan; }
  int64_t trace_count() const { return trace_count_; }

 private:
  // What runs on this data have shown, by the index of the assumption or under kRowCounts.
  using Facts = std::map<size_t, Tensor>;

  struct SizedPlan {
    Plan plan;
    Shape row_counts;  // Of the tokens that are not skipped.
    std::vector<std::pair<DType, Shape>> data{};
  };

  Plan& plan_for(std::span<const Tensor> data, Arguments arguments, const Facts& facts);
  SizedPlan make_plan(std::span<const Tensor> data, Arguments arguments, Facts facts);
  std::optional<SizedPlan> plan_with_counts(const std::shared_ptr<const Schedule>& schedule,
                                            const Binding& binding, std::span<const Tensor> data,
                                            Arguments arguments, Facts& facts);

  Tracer tracer_;
  Backend& backend_;
  StepOptions options_;
  // Most recently used first.
  std::list<std::shared_ptr<const Schedule>> schedules_;
  std::list<SizedPlan> plans_;
  int64_t trace_count_ = 0;
};

}  // namespace onnxtrain
