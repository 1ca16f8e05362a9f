#pragma once

#include <algorithm>
#include <cstdint>

#include "base/memory.h"
#include "base/shape.h"
#include "base/thread_pool.h"

namespace onnxtrain::cpu {

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

// One of `parts` nearly equal parts of [0, count), cut at multiples of `unit`.
inline Range part_of(int64_t count, int64_t parts, int64_t part, int64_t unit = 1) {
  const int64_t units = ceil_div(count, unit);
  return {std::min(count, units * part / parts * unit),
          std::min(count, units * (part + 1) / parts * unit)};
}

// A division of independent items among the pool's threads. It depends only on the sizes and the
// number of threads, so sums come out the same on every run.
class Tasks {
 public:
  // `work` counts elements read or written, over all the items.
  Tasks(ThreadPool& pool, int64_t items, int64_t work, int64_t most_per_thread = 4)
      : pool_(&pool), items_(items) {
    // A fork and join, with the cache lines that it moves, costs about this much.
    constexpr int64_t kLeastWork = 1 << 15;
    const int64_t threads = pool.threads();
    const int64_t wanted = std::min(work / kLeastWork, threads * most_per_thread);
    count_ = std::max<int64_t>(
        std::min(items, wanted > threads ? wanted / threads * threads : wanted), 1);
  }

  int64_t count() const { return count_; }

  // Calls body(items, task) for each task.
  template <class Body>
  void run(const Body& body) const {
    pool_->run(count_, [&](int64_t task, int) { body(part_of(items_, count_, task), task); });
  }

 private:
  ThreadPool* pool_;
  int64_t items_;
  int64_t count_;
};

// Rounds a count of floats up to whole cache lines, so that two tasks never share one.
inline int64_t padded_floats(int64_t count) { return round_up(count, kAlignment / sizeof(float)); }

inline int64_t float_bytes(int64_t count) { return count * static_cast<int64_t>(sizeof(float)); }

}  // namespace onnxtrain::cpu
