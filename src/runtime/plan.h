#pragma once

#include <chrono>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "runtime/backend.h"
#include "runtime/schedule.h"

namespace onnxtrain {

// The memory that all of a model's plans work in, one at a time. It grows to fit the largest.
class Arena {
 public:
  explicit Arena(Backend& backend) : backend_(backend) {}

  // Growing loses the contents.
  std::span<std::byte> reserve(int64_t bytes);

 private:
  Backend& backend_;
  std::shared_ptr<std::byte> memory_;
  int64_t size_ = 0;
};

// Is told of each kernel that a plan has run.
class KernelObserver {
 public:
  using Clock = std::chrono::steady_clock;

  virtual void begin_run() = 0;
  virtual void record(const Signature& signature, Clock::time_point start,
                      Clock::time_point end) = 0;

 protected:
  ~KernelObserver() = default;
};

// A schedule at one set of sizes: prepared kernels and the offset of every value.
class Plan {
 public:
  // If the arena would be larger than `wanted_bytes`, it takes the time to pack it tightly.
  Plan(std::shared_ptr<const Schedule> schedule, const Binding& binding, Backend& backend,
       int64_t wanted_bytes = std::numeric_limits<int64_t>::max());

  int64_t arena_bytes() const { return arena_bytes_; }

  const Graph& graph() const { return *schedule_->graph; }

  // `inputs` has the first element of each graph input. Only a commit writes to an input, so a
  // run that throws or does not commit leaves all state as it was.
  void run(std::span<void* const> inputs, Arena& arena, KernelObserver* observer = nullptr);
  bool committed() const { return committed_; }

  // An output of the last run. It lies in the arena, and lasts until the arena is used again.
  Tensor output(size_t index) const;
  const void* output_data(size_t index) const { return address(outputs_[index].place); }
  size_t output_size(size_t index) const { return outputs_[index].layout.size(); }

 private:
  // An address as an offset from one of `bases_`, which may move between runs.
  struct Place {
    int base = 0;
    int64_t offset = 0;
    int block = -1;  // In the arena, while the plan is made.
  };
  struct Step {
    Kernel kernel;
    const Node* node;
    size_t first_argument;
    int64_t scratch_offset = -1;
  };
  struct Output {
    Layout layout;
    Place place;
  };
  struct Copy {
    Place from, to;
    int64_t bytes;
  };
  class Builder;
  using Times = std::vector<KernelObserver::Clock::time_point>;

  void* address(Place place) const { return bases_[place.base] + place.offset; }
  // With `times`, appends the time at which each step ends.
  void run_steps(size_t begin, size_t end, Times* times);
  void report(const Times& times, KernelObserver& observer) const;

  std::shared_ptr<const Schedule> schedule_;
  Binding binding_;
  Backend& backend_;
  std::vector<std::byte*> bases_;  // The arena, the inputs, then the constants.
  std::vector<Step> steps_;
  size_t compute_steps_ = 0;   // Those before the commit phase.
  std::vector<Place> places_;  // The inputs and outputs of each step in turn.
  std::vector<void*> arguments_;
  std::vector<Output> outputs_;
  std::vector<Copy> copies_;
  std::optional<Place> commit_flag_;
  int64_t arena_bytes_ = 0;
  bool committed_ = false;
};

}  // namespace onnxtrain
