#pragma once

#include <map>

#include "onnxtrain/profile.h"
#include "runtime/plan.h"

namespace onnxtrain {

// Gathers a Profile from the plans that it watches.
class Profiler final : public KernelObserver {
 public:
  void begin_run() override { ++profile_.steps; }
  void record(const Signature& signature, Clock::time_point start, Clock::time_point end) override;

  const Profile& profile() const { return profile_; }

 private:
  Profile profile_;
  Clock::time_point began_ = Clock::now();
  std::map<std::string, size_t> index_by_description_;
};

}  // namespace onnxtrain
