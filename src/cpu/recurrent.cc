#include "ops/recurrent.h"

#include <ranges>

#include "cpu/accumulate.h"
#include "cpu/kernels.h"
#include "cpu/packed_product.h"
#include "cpu/simd/recurrent.h"

// The recurrent weights are packed once. Each task then takes its own rows of the batch through
// all the steps, so the threads never wait for each other. Only where the rows are too few for
// that do the threads share the columns of each step's product.
namespace onnxtrain::cpu {
namespace {

using enum ops::CellArray;

// Enough rows to pay for reading the weights, and few enough that their gates stay in L2.
constexpr int64_t kMostRows = 48;

// Fewer multiply-adds than this are done sooner than another thread could help.
constexpr int64_t kLeastSharedWork = 1 << 18;

// Fewer weights than this are multiplied sooner than the threads could meet at each step.
constexpr int64_t kLeastSharedWeights = 1 << 17;

// A task's rows of each array at one step.
using Arrays = std::array<RowSpan, ops::kCellArrays>;

// What the two passes share.
class Recurrence {
 public:
  int64_t scratch_bytes() const {
    return float_bytes(packed_floats_ + pool_->threads() * thread_floats());
  }

 protected:
  struct Stage : ops::CellStage {
    PackedProduct product;
    int64_t packed_at;
  };

  Recurrence(const Signature& signature, ThreadPool& pool, bool forward)
      : layout_(ops::layout_of(static_cast<ops::Cell>(signature.attrs().ints[0]))),
        steps_(signature.inputs[2].shape[0]),
        batch_(signature.inputs[2].shape[1]),
        width_(signature.inputs[1].shape[1]),
        pool_(&pool),
        forward_(forward) {
    for (const ops::CellStage& stage : layout_.stages) {
      const int64_t gates = stage.gates * width_;
      const PackedProduct product(forward ? width_ : gates, forward ? gates : width_,
                                  matrix_loops(signature.attrs().dtype));
      stages_.push_back({stage, product, packed_floats_});
      packed_floats_ += product.packed_floats();
    }
    const int64_t weights = signature.inputs[1].size();
    shares_columns_ = weights >= kLeastSharedWeights &&
                      batch_ < std::min<int64_t>(kTileRows * pool.threads(), kMostRows);
    const bool shares_rows = !shares_columns_ && steps_ * batch_ * weights >= kLeastSharedWork;
    tasks_ =
        std::min(batch_, round_up(ceil_div(batch_, kMostRows), shares_rows ? pool.threads() : 1));
  }

  // What a task keeps from one step to the next.
  struct Progress {
    const float* packed = nullptr;
    Lookahead ahead{};
    bool reversed = false;
  };

  // Fetches these arrays, of so many slots each, during the step's products.
  void begin_step(Progress& progress, int64_t rows,
                  std::initializer_list<std::pair<RowSpan, int64_t>> coming) const {
    progress.reversed = !progress.reversed;
    const int64_t time = progress.ahead.elapsed();
    progress.ahead.clear();
    for (const auto& [array, slots] : coming)
      progress.ahead.add({array.data, rows, slots * width_, array.stride});
    progress.ahead.spread_over(time);
  }

  void multiply(const Stage& stage, Progress& progress, PackedProduct::Job job) const {
    const PackedProduct& product = stage.product;
    job.packed = progress.packed + stage.packed_at;
    job.reversed = progress.reversed;
    job.ahead = &progress.ahead;
    if (!shares_columns_) return product.multiply(job);
    // There is then one task, which runs outside the pool.
    pool_->run(pool_->threads(), [&](int64_t part, int) {
      PackedProduct::Job own = job;
      if (part > 0) own.ahead = nullptr;
      product.multiply(own, part_of(product.panels(), pool_->threads(), part));
    });
  }

  // Packs the weights, then calls body(rows, packed weights, the thread's own floats).
  template <class Body>
  void for_each_task(Buffers buffers, std::byte* scratch, const Body& body) const {
    auto* packed = reinterpret_cast<float*>(scratch);
    for (const Stage& stage : stages_) {
      const float* first = buffers.in<float>(1) + stage.first_gate * width_ * width_;
      const Matrix weights = forward_ ? Matrix{first, 1, width_} : Matrix{first, width_, 1};
      Tasks(*pool_, stage.product.panels(), stage.product.packed_floats())
          .run([&](Range panels, int64_t) {
            stage.product.pack(weights, packed + stage.packed_at, panels);
          });
    }
    pool_->run(tasks_, [&](int64_t task, int thread) {
      body(part_of(batch_, tasks_, task), packed,
           packed + packed_floats_ + thread * thread_floats());
    });
  }

  // The rows from `rows.begin` at one step of a [steps, batch, slots * width] array.
  RowSpan at(const void* array, int64_t slots, int64_t step, Range rows) const {
    const RowSpan all{static_cast<float*>(const_cast<void*>(array)), slots * width_};
    return all.from(step * batch_ + rows.begin);
  }

  // One of the three arrays of a thread's own.
  RowSpan own(float* floats, int64_t index) const {
    return {floats + index * thread_floats() / 3, own_stride()};
  }

  CellRow row_of(const Arrays& arrays, int64_t row) const {
    CellRow cells{.width = width_};
    for (size_t i = 0; i < arrays.size(); ++i) cells.arrays[i] = arrays[i][row];
    return cells;
  }

  void copy_states(RowSpan from, RowSpan to, int64_t rows) const {
    for (int64_t row = 0; row < rows; ++row)
      std::copy_n(from[row], layout_.states * width_, to[row]);
  }

  const ops::CellLayout& layout_;
  const CellLoops& loops_ = cell_loops();
  int64_t steps_, batch_, width_;
  std::vector<Stage> stages_;

 private:
  // With a spare cache line, or all the rows would fall in the same cache sets.
  int64_t own_stride() const { return padded_floats(layout_.saved * width_ + 1); }
  int64_t thread_floats() const { return 3 * ceil_div(batch_, tasks_) * own_stride(); }

  ThreadPool* pool_;
  bool forward_;
  bool shares_columns_;
  int64_t tasks_;
  int64_t packed_floats_ = 0;
};

class ForwardPass : public Recurrence {
 public:
  ForwardPass(const Signature& signature, ThreadPool& pool) : Recurrence(signature, pool, true) {}

  void operator()(Buffers buffers, std::byte* scratch) const {
    for_each_task(buffers, scratch, [&](Range rows, const float* packed, float* floats) {
      Progress progress{packed};
      Arrays arrays;
      arrays[kProduct] = own(floats, 0);
      arrays[kAfter] = at(buffers.out(0), layout_.states, 0, rows);
      copy_states(at(buffers.in(4), layout_.states, 0, rows), arrays[kAfter], rows.size());
      for (int64_t t = 0; t < steps_; ++t) {
        arrays[kGiven] = at(buffers.in(0), layout_.gates, t, rows);
        arrays[kBefore] = arrays[kAfter];
        arrays[kAfter] = at(buffers.out(0), layout_.states, t + 1, rows);
        arrays[kSaved] = at(buffers.out(1), layout_.saved, t, rows);
        begin_step(progress, rows.size(),
                   {{arrays[kGiven], layout_.gates},
                    {arrays[kSaved], layout_.saved},
                    {arrays[kAfter], layout_.states}});
        step(arrays, rows.size(), progress, buffers.in<float>(3));
        const bool* active = buffers.in<bool>(2) + t * batch_ + rows.begin;
        for (int64_t row = 0; row < rows.size(); ++row) {
          if (!active[row]) copy_states(arrays[kBefore].from(row), arrays[kAfter].from(row), 1);
        }
      }
    });
  }

 private:
  void step(const Arrays& arrays, int64_t rows, Progress& progress, const float* bias) const {
    for (const Stage& stage : stages_) {
      const int64_t first = stage.first_gate * width_;
      multiply(stage, progress,
               {.a = arrays[stage.operand].from(0, stage.slot * width_).matrix(),
                .rows = rows,
                .c = arrays[kProduct].from(0, first),
                .bias = bias + first});
      for (int64_t row = 0; row < rows; ++row) loops_.forward(stage.formula, row_of(arrays, row));
    }
  }
};

class BackwardPass : public Recurrence {
 public:
  BackwardPass(const Signature& signature, ThreadPool& pool) : Recurrence(signature, pool, false) {}

  void operator()(Buffers buffers, std::byte* scratch) const {
    for_each_task(buffers, scratch, [&](Range rows, const float* packed, float* floats) {
      const auto states = [&](int input, int64_t t) {
        return at(buffers.in(input), layout_.states, t, rows);
      };
      Progress progress{packed};
      Arrays arrays;
      arrays[kAfterGrad] = own(floats, 0);
      arrays[kBeforeGrad] = own(floats, 1);
      arrays[kSavedGrad] = own(floats, 2);
      copy_states(states(0, steps_), arrays[kAfterGrad], rows.size());
      for (int64_t t = steps_ - 1; t >= 0; --t) {
        arrays[kBefore] = states(3, t);
        arrays[kAfter] = states(3, t + 1);
        arrays[kSaved] = at(buffers.in(4), layout_.saved, t, rows);
        arrays[kGivenGrad] = at(buffers.out(1), layout_.gates, t, rows);
        arrays[kProductGrad] =
            at(buffers.out(layout_.scales_product ? 2 : 1), layout_.gates, t, rows);
        copy_states(states(0, t), arrays[kBeforeGrad], rows.size());
        skip_inactive(arrays, rows.size(), buffers.in<bool>(2) + t * batch_ + rows.begin);
        const int64_t next = std::max<int64_t>(t - 1, 0);
        begin_step(progress, rows.size(),
                   {{states(0, next), layout_.states},
                    {states(3, next), layout_.states},
                    {at(buffers.in(4), layout_.saved, next, rows), layout_.saved},
                    {at(buffers.out(1), layout_.gates, next, rows), layout_.gates}});
        step(arrays, rows.size(), progress);
        std::swap(arrays[kBeforeGrad], arrays[kAfterGrad]);
      }
      copy_states(arrays[kAfterGrad], at(buffers.out(0), layout_.states, 0, rows), rows.size());
    });
  }

 private:
  // Their gradient goes past the cell, and none goes through it.
  void skip_inactive(const Arrays& arrays, int64_t rows, const bool* active) const {
    for (int64_t row = 0; row < rows; ++row) {
      if (active[row]) continue;
      add_(arrays[kBeforeGrad][row], arrays[kAfterGrad][row], layout_.states * width_);
      std::fill_n(arrays[kAfterGrad][row], layout_.states * width_, 0.0F);
    }
  }

  void step(const Arrays& arrays, int64_t rows, Progress& progress) const {
    for (const Stage& stage : stages_ | std::views::reverse) {
      for (int64_t row = 0; row < rows; ++row) loops_.backward(stage.formula, row_of(arrays, row));
      multiply(stage, progress,
               {.a = arrays[kProductGrad].from(0, stage.first_gate * width_).matrix(),
                .rows = rows,
                .c = arrays[gradient_of(stage.operand)].from(0, stage.slot * width_),
                .accumulate = stage.operand == kBefore});
    }
  }

  Accumulate add_{ops::kAdd};
};

template <class Pass>
Kernel prepare(const Signature& signature, ThreadPool& pool) {
  const Pass pass(signature, pool);
  return {pass, pass.scratch_bytes()};
}

// The gates take the place of what is given for them, and their gradients take theirs in turn. The
// formulas read a gate before they write it.
template <int kInput>
bool overwrites_gates(const Node& /*node*/, int output, int input) {
  return output == 1 && input == kInput;
}

const bool kAdded = add_kernels({
    {.op = ONNXTRAIN_FOR_OP(kRecurrence),
     .prepare = prepare<ForwardPass>,
     .may_overwrite = overwrites_gates<0>},
    {.op = ONNXTRAIN_FOR_OP(kRecurrenceGrad),
     .prepare = prepare<BackwardPass>,
     .may_overwrite = overwrites_gates<4>},
});

}  // namespace
}  // namespace onnxtrain::cpu
