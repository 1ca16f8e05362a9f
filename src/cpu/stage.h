#pragma once

#include <memory>

#include "cpu/accumulate.h"
#include "cpu/tasks.h"
#include "ops/elementwise.h"
#include "runtime/backend.h"

namespace onnxtrain::cpu {

// A kernel that runs a range of its pixels at a time, on one thread. It runs alone, or takes turns
// with others in a pipeline.
class Stage {
 public:
  struct Sizes {
    int64_t pixels = 0;
    int64_t work = 0;  // As `Tasks` counts it.
    int64_t shared_bytes = 0;
    int64_t own_bytes = 0;         // For each task.
    int64_t tasks_per_thread = 4;  // Fewer where each task has long sums.
  };

  struct Context {
    Buffers buffers;
    std::byte* shared;
    std::byte* own;
    Lookahead* ahead = nullptr;  // To advance while it runs, if it is in a pipeline.

    float* own_floats() const { return reinterpret_cast<float*>(own); }
  };

  virtual ~Stage() = default;

  const Sizes& sizes() const { return sizes_; }

  // Fills the shared memory, before the tasks start.
  virtual void prepare(const Context& /*context*/) const {}
  virtual void begin_task(const Context& /*context*/) const {}
  virtual void run(const Context& context, Range pixels) const = 0;
  virtual void end_task(const Context& /*context*/) const {}
  // Gathers the tasks' sums. The context is the first task's, and the others follow it.
  virtual void finish(const Context& /*context*/, int64_t /*tasks*/) const {}

  // The pixels of the first input that `run` reads.
  virtual Range reach(Range pixels) const { return pixels; }

  int64_t scratch_bytes(int64_t tasks) const {
    return sizes_.shared_bytes + tasks * sizes_.own_bytes;
  }
  Context context(Buffers buffers, std::byte* scratch, int64_t task) const {
    return {buffers, scratch, scratch + scratch_bytes(task)};
  }

 protected:
  // Adds `count` floats of each task's memory, from the byte `offset` on, to the first task's.
  const float* add_up(const Context& context, int64_t tasks, int64_t offset, int64_t count) const;

  Sizes sizes_;
  Accumulate add_{ops::kAdd};
};

using StagePointer = std::shared_ptr<const Stage>;

Kernel run_alone(StagePointer stage, ThreadPool& pool);

}  // namespace onnxtrain::cpu
