#include "cpu/stage.h"

namespace onnxtrain::cpu {

const float* Stage::add_up(const Context& context, int64_t tasks, int64_t offset,
                           int64_t count) const {
  const auto sums_of = [&](int64_t task) {
    return reinterpret_cast<float*>(context.own + task * sizes_.own_bytes + offset);
  };
  for (int64_t task = 1; task < tasks; ++task) add_(sums_of(0), sums_of(task), count);
  return sums_of(0);
}

Kernel run_alone(StagePointer stage, ThreadPool& pool) {
  const Stage::Sizes& sizes = stage->sizes();
  const Tasks tasks(pool, sizes.pixels, sizes.work, sizes.tasks_per_thread);
  const int64_t scratch_bytes = stage->scratch_bytes(tasks.count());
  return {[stage = std::move(stage), tasks](Buffers buffers, std::byte* scratch) {
            const Stage::Context first = stage->context(buffers, scratch, 0);
            stage->prepare(first);
            tasks.run([&](Range pixels, int64_t task) {
              const Stage::Context context = stage->context(buffers, scratch, task);
              stage->begin_task(context);
              stage->run(context, pixels);
              stage->end_task(context);
            });
            stage->finish(first, tasks.count());
          },
          scratch_bytes};
}

}  // namespace onnxtrain::cpu
