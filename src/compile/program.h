#pragma once

#include <functional>
#include <list>
#include <memory>
#include <span>

#include "runtime/plan.h"

namespace onnxtrain {

// One kind of step, for data of any shape. It traces when no earlier trace's guards hold, plans
// when the sizes are new, and otherwise only compares shapes. Both caches are bounded.
class Program {
 public:
  // Builds the step for data like this. The data must be the graph's first inputs, and each named
  // axis must be the size of one of their axes.
  using Tracer = std::function<std::unique_ptr<Graph>(std::span<const Tensor> data)>;

  Program(Tracer tracer, Backend& backend) : tracer_(std::move(tracer)), backend_(backend) {}

  // The plan lasts until the next call.
  Plan& plan_for(std::span<const Tensor> data);

  int64_t trace_count() const { return trace_count_; }

 private:
  struct SizedPlan {
    std::vector<std::pair<DType, Shape>> data;
    Plan plan;
  };

  Plan make_plan(std::span<const Tensor> data);

  Tracer tracer_;
  Backend& backend_;
  // Most recently used first.
  std::list<std::shared_ptr<const Schedule>> schedules_;
  std::list<SizedPlan> plans_;
  int64_t trace_count_ = 0;
};

}  // namespace onnxtrain
