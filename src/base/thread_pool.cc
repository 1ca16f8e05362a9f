#include "base/thread_pool.h"

#include <hwy/cache_control.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <fstream>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/memory.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace onnxtrain {
namespace {

#ifdef __x86_64__
constexpr uint64_t kFlushBits = 0x8040;
uint64_t float_control() { return _mm_getcsr(); }
void set_float_control(uint64_t bits) { _mm_setcsr(static_cast<unsigned>(bits)); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = uint64_t{1} << 24;
uint64_t float_control() {
  uint64_t bits = 0;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void set_float_control(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
constexpr uint64_t kFlushBits = 0;
uint64_t float_control() { return 0; }
void set_float_control(uint64_t /*bits*/) {}
#endif

// Long enough to bridge the gap between two steps called from Python.
constexpr std::chrono::microseconds kSpinTime{200};

// Whether `ready` came true within the spin time.
template <class Ready>
bool spin_until(const Ready& ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 64; ++i) {
      if (ready()) return true;
      hwy::Pause();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

int available_threads() {
  int count = static_cast<int>(std::thread::hardware_concurrency());
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) count = CPU_COUNT(&allowed);
  double quota = 0;
  double period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period) {
    count = std::min(count, static_cast<int>(std::ceil(quota / period)));
  }
#endif
  return std::max(count, 1);
}

FlushDenormals::FlushDenormals() : saved_(float_control()) {
  set_float_control(saved_ | kFlushBits);
}

FlushDenormals::~FlushDenormals() { set_float_control(saved_); }

class ThreadPool::Crew {
 public:
  explicit Crew(int threads) : shares_(threads) {}

  ~Crew() {
    stopping_ = true;
    announce();
  }

  void start() {
    for (int thread = 1; thread < std::ssize(shares_); ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  }

  void run(int64_t count, const void* closure, Function function) {
    closure_ = closure;
    function_ = function;
    const int64_t threads = std::ssize(shares_);
    for (int64_t thread = 0; thread < threads; ++thread) {
      shares_[thread].next.store(count * thread / threads, std::memory_order_relaxed);
      shares_[thread].end = count * (thread + 1) / threads;
    }
    door_.fetch_or(kOpen);
    announce();
    work(0);
    door_.fetch_and(~kOpen);
    while (!spin_until([this] { return door_.load() == 0; })) std::this_thread::yield();
  }

 private:
  struct alignas(kAlignment) Share {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
  };

  static constexpr uint32_t kOpen = 1U << 31;

  void announce() {
    job_number_.fetch_add(1);
    job_number_.notify_all();
  }

  void serve(int thread) {
    const FlushDenormals flush;
    for (uint32_t seen = 0; !stopping_;) {
      if (!spin_until([&] { return job_number_.load() != seen; })) job_number_.wait(seen);
      seen = job_number_.load();
      if ((door_.fetch_add(1) & kOpen) != 0) work(thread);
      door_.fetch_sub(1);
    }
  }

  void work(int thread) {
    for (size_t turn = 0; turn < shares_.size(); ++turn) {
      Share& share = shares_[(thread + turn) % shares_.size()];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
        if (task < share.end) function_(closure_, task, thread);
      }
    }
  }

  alignas(kAlignment) std::atomic<uint32_t> job_number_{0};
  // kOpen while the job may be joined, plus the number of workers inside it.
  std::atomic<uint32_t> door_{0};
  std::atomic<bool> stopping_{false};
  const void* closure_ = nullptr;
  Function function_ = nullptr;
  std::vector<Share> shares_;
  std::vector<std::jthread> workers_;  // Last, so that they are joined before the rest goes.
};

ThreadPool::ThreadPool(int threads) : threads_(threads), owner_process_(getpid()) {
  constexpr int kMostThreads = 1024;
  if (threads < 1 || threads > kMostThreads) {
    fail("threads is {}, but must be between 1 and {}", threads, kMostThreads);
  }
  crew_ = std::make_unique<Crew>(threads);
  crew_->start();
}

ThreadPool::~ThreadPool() {
  // A forked child has no workers to join.
  if (getpid() != owner_process_) std::ignore = crew_.release();
}

void ThreadPool::dispatch(int64_t count, const void* closure, Function function) {
  crew_->run(count, closure, function);
}

}  // namespace onnxtrain
