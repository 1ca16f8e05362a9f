#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "onnxtrain/error.h"

namespace onnxtrain {

/// Where the time of some steps went.
struct ONNXTRAIN_API Profile {
  /// One kernel at one shape. The figures are totals over its calls.
  struct Kernel {
    std::string op;
    std::string phase;   ///< "forward", "backward" or "update".
    std::string node;    ///< The part of the model that it comes from.
    std::string shapes;  ///< Of its largest inputs and outputs.
    int64_t calls = 0;
    double seconds = 0;
    double flops = 0;  ///< By the op's definition, whatever the kernel saves.
    double bytes = 0;  ///< Each input and output, counted once.
  };

  struct Call {
    size_t kernel;  ///< An index into `kernels`.
    double start;   ///< In seconds since the profile began.
    double seconds;
  };

  /// Time, GFLOP/s and GB/s for each op, and then for each kernel, slowest first.
  std::string table() const;
  /// Writes the calls in the Trace Event format, which Perfetto opens.
  void save_trace(const std::filesystem::path& path) const;

  int64_t steps = 0;
  std::vector<Kernel> kernels;
  std::vector<Call> calls;  ///< Only the first 100,000.
};

}  // namespace onnxtrain
