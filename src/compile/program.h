#pragma once

#include <functional>
#include <limits>
#include <list>
#include <map>
#include <memory>
#include <span>

#include "onnxtrain/step_options.h"
#include "runtime/plan.h"

namespace onnxtrain {

class MemoryPlanner;

// One kind of step, for data of any shape. It traces when no earlier trace's guards and assumptions
// hold, plans when the sizes are new, and otherwise only compares shapes. Both caches are bounded.
// Under a memory limit it also traces, and chooses afresh, for sizes that no earlier choice fits.
class Program {
 public:
  // Builds the step for data like this. The data must be the graph's first inputs, and each named
  // axis must be the size of one of their axes. `peek` is for the graph that it traces into.
  using Tracer =
      std::function<std::unique_ptr<Graph>(std::span<const Tensor> data, const Peek& peek)>;
  // The first element of each of the graph's inputs.
  using Arguments = std::span<void* const>;

  // What keeping to a memory limit may need.
  struct MemoryAids {
    // The same step with no padding skipped, so that its batch can be split.
    Tracer unskipped{};
    // The bytes of all the state, if that is more than the graph's inputs.
    std::function<int64_t()> state_bytes{};
  };

  Program(Tracer tracer, Backend& backend, StepOptions options, MemoryAids aids);
  Program(Tracer tracer, Backend& backend) : tracer_(std::move(tracer)), backend_(backend) {}

  const Plan& run(std::span<const Tensor> data, Arguments arguments, Arena& arena,
                  KernelObserver* observer = nullptr);
  void prepare(std::span<const Tensor> data, Arguments arguments) { plan_for(data, arguments, {}); }

  // These trace the step anew, and keep nothing. The planner must not outlive its arguments.
  std::unique_ptr<Graph> trace(std::span<const Tensor> data, Arguments arguments) const {
    return trace(tracer_, data, arguments, {});
  }
  std::unique_ptr<MemoryPlanner> planner_for(std::span<const Tensor> data, Arguments arguments,
                                             const StepOptions& options) const;
  // What the step holds besides the arena.
  int64_t held_bytes(const Graph& step, size_t data_count) const;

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

  struct Compiled {
    std::shared_ptr<const Schedule> schedule;
    int64_t arena_bytes = std::numeric_limits<int64_t>::max();  // What its plans should keep to.
    double slowdown = 0;  // Its time over the plain one's, which has zero and is tried first.
    // The smallest batch, in elements and tokens, that has been too large for it.
    int64_t too_large = std::numeric_limits<int64_t>::max();
  };

  Plan& plan_for(std::span<const Tensor> data, Arguments arguments, const Facts& facts);
  SizedPlan make_plan(std::span<const Tensor> data, Arguments arguments, Facts facts);
  std::optional<SizedPlan> plan_with_counts(Compiled& compiled, const Binding& binding,
                                            std::span<const Tensor> data, Arguments arguments,
                                            Facts& facts);
  std::optional<SizedPlan> reuse_schedule(std::span<const Tensor> data, Arguments arguments,
                                          Facts& facts);
  std::unique_ptr<Graph> trace(const Tracer& tracer, std::span<const Tensor> data,
                               Arguments arguments, const Facts& facts) const;
  std::unique_ptr<MemoryPlanner> planner_for(std::span<const Tensor> data, Arguments arguments,
                                             const StepOptions& options, const Facts& facts) const;
  void add_schedules(std::span<const Tensor> data, Arguments arguments, const Facts& facts);

  Tracer tracer_;
  Backend& backend_;
  StepOptions options_;
  MemoryAids aids_;
  // Most recently used first.
  std::list<Compiled> schedules_;
  std::list<SizedPlan> plans_;
  int64_t trace_count_ = 0;
};

}  // namespace onnxtrain
