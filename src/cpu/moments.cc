#include <cmath>
#include <numeric>

#include "cpu/kernels.h"
#include "cpu/stage.h"
#include "ops/norm.h"

// The mean and variance of each column in one sweep. Each batch of rows is summed about the mean of
// those before it, so no precision is lost however far that mean is from zero.
namespace onnxtrain::cpu {
namespace {

// The terms of a sum in float32.
constexpr int64_t kMostTerms = 512;

// What a task has seen so far.
struct Summary {
  struct Counts {
    int64_t merged, pending;  // Rows.
  };

  Counts& counts;
  // For each column, over the merged rows. The squares are about the means.
  double* means;
  double* squares;
  // Over the pending rows. Short rows are taken several at a time, to fill the vectors.
  float* center;
  float* pending_sums;
  float* pending_squares;

  static int64_t bytes(int64_t width) {
    return int64_t{kAlignment} + 7 * float_bytes(padded_floats(width));
  }

  Summary(std::byte* memory, int64_t width)
      : counts(*reinterpret_cast<Counts*>(memory)),
        means(reinterpret_cast<double*>(memory + kAlignment)),
        squares(means + padded_floats(width)),
        center(reinterpret_cast<float*>(squares + padded_floats(width))),
        pending_sums(center + padded_floats(width)),
        pending_squares(pending_sums + padded_floats(width)) {}

  // Takes in more rows of a column. `share` is theirs among all the rows.
  void merge(int64_t column, double share, double mean, double sum_of_squares) const {
    const double shift = mean - means[column];
    means[column] += shift * share;
    squares[column] += sum_of_squares + shift * shift * static_cast<double>(counts.merged) * share;
  }

  double share_of(int64_t rows) const {
    return static_cast<double>(rows) / static_cast<double>(counts.merged + rows);
  }
};

class Moments final : public Stage {
 public:
  explicit Moments(const Signature& signature)
      : columns_(signature.inputs[0].shape.back()),
        together_(columns_ < 64 ? std::max(padded_floats(1) / std::gcd(columns_, padded_floats(1)),
                                           int64_t{2})
                                : 1),
        width_(columns_ * together_) {
    const int64_t size = signature.inputs[0].size();
    sizes_ = {.pixels = size / std::max<int64_t>(columns_, 1),
              .work = size * 2,
              .own_bytes = Summary::bytes(width_)};
    if (sizes_.pixels < 8 * kMostTerms) sizes_.tasks_per_thread = 1;
  }

  void begin_task(const Context& context) const override {
    std::fill_n(context.own, sizes_.own_bytes, std::byte{0});
  }

  void run(const Context& context, Range rows) const override {
    const Summary summary(context.own, width_);
    const float* x = context.buffers.in<float>(0);
    if (summary.counts.merged + summary.counts.pending == 0 && rows.size() > 0)
      guess_center(x + rows.begin * columns_, std::min<int64_t>(rows.size(), 16), summary);
    while (rows.size() > 0) {
      const int64_t count = std::min(rows.size(), kMostTerms * together_ - summary.counts.pending);
      add_rows(x + rows.begin * columns_, count, summary);
      rows.begin += count;
      summary.counts.pending += count;
      if (summary.counts.pending == kMostTerms * together_) merge_pending(summary);
    }
  }

  void end_task(const Context& context) const override { merge_pending({context.own, width_}); }

  void finish(const Context& context, int64_t tasks) const override {
    const Summary total(context.own, width_);
    for (int64_t task = 1; task < tasks; ++task) {
      const Summary part(context.own + task * sizes_.own_bytes, width_);
      if (part.counts.merged == 0) continue;
      const double share = total.share_of(part.counts.merged);
      for (int64_t i = 0; i < columns_; ++i) total.merge(i, share, part.means[i], part.squares[i]);
      total.counts.merged += part.counts.merged;
    }
    const double inverse_count = 1 / static_cast<double>(total.counts.merged);
    for (int64_t i = 0; i < columns_; ++i) {
      context.buffers.out<float>(0)[i] =
          total.counts.merged > 0 ? static_cast<float>(total.means[i]) : NAN;
      context.buffers.out<float>(1)[i] = static_cast<float>(total.squares[i] * inverse_count);
    }
  }

 private:
  void add_rows(const float* x, int64_t rows, const Summary& summary) const {
    const int64_t whole = rows / together_;
    const int64_t rest = rows % together_ * columns_;
    loops_->column_sums({x, summary.center, whole, width_, width_}, nullptr, summary.pending_sums,
                        summary.pending_squares);
    loops_->column_sums({x + whole * width_, summary.center, 1, rest, rest}, nullptr,
                        summary.pending_sums, summary.pending_squares);
  }

  void fold_pending(const Summary& summary) const {
    for (int64_t first = columns_; first < width_; first += columns_) {
      add_(summary.pending_sums, summary.pending_sums + first, columns_);
      add_(summary.pending_squares, summary.pending_squares + first, columns_);
    }
  }

  // Repeats the first row of the center, and clears the sums.
  void start_pending(const Summary& summary) const {
    for (int64_t first = columns_; first < width_; first += columns_)
      std::copy_n(summary.center, columns_, summary.center + first);
    std::fill_n(summary.pending_sums, width_, 0.0F);
    std::fill_n(summary.pending_squares, width_, 0.0F);
  }

  void guess_center(const float* x, int64_t rows, const Summary& summary) const {
    add_rows(x, rows, summary);
    fold_pending(summary);
    for (int64_t i = 0; i < columns_; ++i)
      summary.center[i] = summary.pending_sums[i] / static_cast<float>(rows);
    start_pending(summary);
  }

  void merge_pending(const Summary& summary) const {
    const int64_t rows = std::exchange(summary.counts.pending, 0);
    if (rows == 0) return;
    fold_pending(summary);
    const double share = summary.share_of(rows);
    const double inverse_count = 1 / static_cast<double>(rows);
    for (int64_t i = 0; i < columns_; ++i) {
      const double offset = summary.pending_sums[i] * inverse_count;
      summary.merge(i, share, summary.center[i] + offset,
                    std::max(summary.pending_squares[i] - summary.pending_sums[i] * offset, 0.0));
      summary.center[i] = static_cast<float>(summary.means[i]);
    }
    summary.counts.merged += rows;
    start_pending(summary);
  }

  int64_t columns_, together_, width_;
  const RowLoops* loops_ = &row_loops();
};

StagePointer make_stage(const Signature& signature) { return std::make_shared<Moments>(signature); }

const bool kAdded = add_kernels({{
    .op = ONNXTRAIN_FOR_OP(kMoments),
    .prepare = [](const Signature& signature,
                  ThreadPool& pool) { return run_alone(make_stage(signature), pool); },
    .streaming =
        [](const Node& node) {
          return node.inputs[0].rank() > 2 ? Streaming::kPixels : Streaming::kNone;
        },
    .make_stage = make_stage,
}});

}  // namespace
}  // namespace onnxtrain::cpu
