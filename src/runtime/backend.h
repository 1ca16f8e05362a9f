#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "ir/op.h"
#include "ir/target.h"

namespace onnxtrain {

// One node, ready to run at one shape.
struct Kernel {
  // `scratch` holds `scratch_bytes` of aligned memory, of no use after the call.
  std::function<void(Buffers buffers, std::byte* scratch)> run;
  int64_t scratch_bytes = 0;
};

// A device's kernels and memory.
class Backend : public Target {
 public:
  // Does the work that depends on shapes, so that running is only arithmetic. It is not called
  // for a node whose outputs are all empty.
  virtual Kernel prepare(const Signature& signature) = 0;

  virtual std::shared_ptr<std::byte> allocate(int64_t bytes) = 0;
  virtual void copy(const void* from, void* to, int64_t bytes) = 0;
};

}  // namespace onnxtrain
