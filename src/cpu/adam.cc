#include "ops/adam.h"

#include "base/random.h"
#include "cpu/kernels.h"
#include "cpu/simd/adam_16_bit.h"
#include "cpu/simd/simd.h"
#include "cpu/tasks.h"

// The hottest element-wise chain of a small model, as one compiled loop.
namespace onnxtrain::cpu {
namespace {

// Calls adam(buffers, first, count) on whole cache lines of the narrowest array.
template <class Loop>
Kernel share_out(const Signature& signature, ThreadPool& pool, Loop adam) {
  const int64_t size = signature.inputs[0].size();
  const int64_t line = padded_floats(1) * (is_half(signature.inputs[2].dtype) ? 2 : 1);
  return {[size, line, tasks = Tasks(pool, ceil_div(size, line), size * 4), adam](Buffers buffers,
                                                                                  std::byte*) {
    tasks.run([&](Range lines, int64_t) {
      adam(buffers, lines.begin * line, std::min(lines.end * line, size) - lines.begin * line);
    });
  }};
}

Kernel prepare(const Signature& signature, ThreadPool& pool) {
  return share_out(signature, pool, element_loops().adam);
}

Kernel prepare_16_bit(const Signature& signature, ThreadPool& pool) {
  return share_out(signature, pool,
                   [adam = adam_16_bit_loop(), stream = signature.attrs().ints[0]](
                       Buffers buffers, int64_t first, int64_t count) {
                     adam(buffers, derive_key(*buffers.in<uint64_t>(11), stream), first, count);
                   });
}

// Each element is read from all the inputs before any output has it.
bool may_overwrite(const Node& /*node*/, int /*output*/, int input) { return input < 4; }

const bool kAdded = add_kernels({
    {.op = ONNXTRAIN_FOR_OP(kAdam), .prepare = prepare, .may_overwrite = may_overwrite},
    {.op = ONNXTRAIN_FOR_OP(kAdam16Bit), .prepare = prepare_16_bit, .may_overwrite = may_overwrite},
});

}  // namespace
}  // namespace onnxtrain::cpu
