#include "ops/adam.h"

#include "cpu/kernels.h"
#include "cpu/simd/simd.h"
#include "cpu/tasks.h"

// The hottest element-wise chain of a small model, as one compiled loop.
namespace onnxtrain::cpu {
namespace {

Kernel prepare(const Signature& signature, ThreadPool& pool) {
  const int64_t size = signature.inputs[0].size();
  const int64_t line = padded_floats(1);
  return {[size, line, tasks = Tasks(pool, ceil_div(size, line), size * 4),
           adam = element_loops().adam](Buffers buffers, std::byte*) {
    tasks.run([&](Range lines, int64_t) {
      adam(buffers, lines.begin * line, std::min(lines.end * line, size) - lines.begin * line);
    });
  }};
}

// Each element is read from all the inputs before any output has it.
const bool kAdded =
    add_kernels({{.op = ONNXTRAIN_FOR_OP(kAdam),
                  .prepare = prepare,
                  .may_overwrite = [](const Node&, int, int input) { return input < 4; }}});

}  // namespace
}  // namespace onnxtrain::cpu
