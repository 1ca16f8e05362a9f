#include <cstring>

#include "cpu/kernels.h"
#include "cpu/tasks.h"
#include "ops/indexing.h"
#include "ops/movement.h"

// The ops that change a small part of their first input. Where that dies here, the rest is not
// copied.
namespace onnxtrain::cpu {
namespace {

Kernel prepare_add_to_slice(const Signature& signature, ThreadPool& pool) {
  const Layout& part = signature.inputs[1];
  const View view = ops::slice_view(signature, signature.outputs[0]);
  return {[walk = StridedWalk(part.shape, part.strides, view.strides), offset = view.offset,
           bytes = signature.outputs[0].byte_size(),
           tasks = Tasks(pool, part.size(), part.size() * 3)](Buffers buffers, std::byte*) {
    if (buffers.out() != buffers.in(0)) std::memcpy(buffers.out(), buffers.in(0), bytes);
    tasks.run([&](Range range, int64_t) {
      walk.add(buffers.in<float>(1), buffers.out<float>() + offset, range.begin, range.end);
    });
  }};
}

Kernel prepare_scatter(const Signature& signature, ThreadPool& /*pool*/) {
  return {[signature](Buffers buffers, std::byte*) { ops::kScatter.evaluate(signature, buffers); }};
}

bool overwrites_first(const Node& /*node*/, int /*output*/, int input) { return input == 0; }

const bool kAdded = add_kernels({
    {.op = ONNXTRAIN_FOR_OP(kAddToSlice),
     .prepare = prepare_add_to_slice,
     .may_overwrite = overwrites_first},
    {.op = ONNXTRAIN_FOR_OP(kScatter),
     .prepare = prepare_scatter,
     .any_dtype = true,
     .may_overwrite = overwrites_first},
});

}  // namespace
}  // namespace onnxtrain::cpu
