#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace onnxtrain {

// The processors that this process may use: its affinity mask, limited by its cgroup's quota.
int available_threads();

// Makes the calling thread treat denormal floats as zero. They can slow a step a hundredfold.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  uint64_t saved_;
};

// Persistent threads that spin briefly between jobs and then sleep.
//
// Each thread starts on its own share of the tasks, so data stays in one cache from kernel to
// kernel, and then takes what others have left. The caller never waits for a thread that has not
// started, so a busy machine or a fork slows a job but cannot stall it.
class ThreadPool {
 public:
  // `threads` counts the caller.
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return threads_; }

  // Calls body(task, thread) for each task in [0, count). `body` must not throw.
  template <class Body>
  void run(int64_t count, const Body& body) {
    if (count <= 1 || threads_ == 1) {
      for (int64_t task = 0; task < count; ++task) body(task, 0);
      return;
    }
    dispatch(count, &body, [](const void* closure, int64_t task, int thread) {
      (*static_cast<const Body*>(closure))(task, thread);
    });
  }

 private:
  using Function = void (*)(const void* closure, int64_t task, int thread);
  class Crew;

  void dispatch(int64_t count, const void* closure, Function function);

  int threads_;
  int owner_process_;
  std::unique_ptr<Crew> crew_;
};

}  // namespace onnxtrain
