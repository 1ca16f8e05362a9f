#include <cmath>
#include <numeric>

#include "cpu/kernels.h"
#include "cpu/simd/simd.h"
#include "cpu/tasks.h"
#include "ops/norm.h"

// The mean and variance of each column in one sweep. Each chunk of rows is summed about the mean of
// those before it, so no precision is lost however far that mean is from zero.
namespace onnxtrain::cpu {
namespace {

constexpr int64_t kChunkRows = 512;

// What some rows show of each of `width` columns.
struct Summary {
  double* means;
  double* squares;  // Summed about the means.
  float* center;
  float* chunk_sums;
  float* chunk_squares;

  static int64_t bytes(int64_t width) { return 7 * float_bytes(padded_floats(width)); }

  Summary(std::byte* memory, int64_t width)
      : means(reinterpret_cast<double*>(memory)),
        squares(means + padded_floats(width)),
        center(reinterpret_cast<float*>(squares + padded_floats(width))),
        chunk_sums(center + padded_floats(width)),
        chunk_squares(chunk_sums + padded_floats(width)) {}

  // Takes in `added` rows of a column, after `before` of them.
  void merge(int64_t column, double before, double added, double mean, double sum_of_squares) const {
    const double shift = mean - means[column];
    const double share = added / (before + added);
    means[column] += shift * share;
    squares[column] += sum_of_squares + shift * shift * before * share;
  }
};

class Moments {
 public:
  Moments(const Signature& signature, ThreadPool& pool)
      : columns_(signature.inputs[0].shape.back()),
        // Short rows are taken several at a time, to fill the vectors.
        width_(columns_ * std::gcd(signature.inputs[0].size() / columns_, columns_ < 64 ? 16 : 1)),
        rows_(signature.inputs[0].size() / width_),
        tasks_(pool, rows_, signature.inputs[0].size() * 2, /*most_per_thread=*/rows_ > 8 * kChunkRows ? 4 : 1) {}

  int64_t scratch_bytes() const { return tasks_.count() * Summary::bytes(width_); }

  void operator()(Buffers buffers, std::byte* scratch) const {
    const auto summary_of = [&](int64_t task) {
      return Summary(scratch + task * Summary::bytes(width_), width_);
    };
    tasks_.run([&](Range rows, int64_t task) {
      summarize(buffers.in<float>(0) + rows.begin * width_, rows.size(), summary_of(task));
    });
    const Summary total = summary_of(0);
    double count = 0;
    for (int64_t task = 0; task < tasks_.count(); ++task) {
      const Summary part = summary_of(task);
      const auto rows = static_cast<double>(part_of(rows_, tasks_.count(), task).size());
      for (int64_t first = 0; first < width_; first += columns_, count += rows) {
        for (int64_t i = 0; count > 0 && i < columns_; ++i)
          total.merge(i, count, rows, part.means[first + i], part.squares[first + i]);
      }
    }
    for (int64_t i = 0; i < columns_; ++i) {
      buffers.out<float>(0)[i] = count > 0 ? static_cast<float>(total.means[i]) : NAN;
      buffers.out<float>(1)[i] = static_cast<float>(total.squares[i] / count);
    }
  }

 private:
  void summarize(const float* x, int64_t rows, const Summary& summary) const {
    const auto sum_chunk = [&](int64_t first, int64_t count) {
      loops_->column_sums({x + first * width_, summary.center, count, width_, width_}, nullptr,
                          summary.chunk_sums, summary.chunk_squares);
    };
    std::fill_n(summary.means, width_, 0.0);
    std::fill_n(summary.squares, width_, 0.0);
    std::fill_n(summary.center, width_, 0.0F);
    // A few rows give the first chunk its center.
    const int64_t sampled = std::min<int64_t>(rows, 16);
    sum_chunk(0, sampled);
    for (int64_t i = 0; i < width_; ++i)
      summary.center[i] = summary.chunk_sums[i] / static_cast<float>(sampled);

    for (int64_t first = 0; first < rows; first += kChunkRows) {
      const int64_t count = std::min(kChunkRows, rows - first);
      sum_chunk(first, count);
      const double inverse_count = 1 / static_cast<double>(count);
      for (int64_t i = 0; i < width_; ++i) {
        const double offset = summary.chunk_sums[i] * inverse_count;
        summary.merge(i, static_cast<double>(first), static_cast<double>(count),
                      summary.center[i] + offset,
                      std::max(summary.chunk_squares[i] - summary.chunk_sums[i] * offset, 0.0));
        summary.center[i] = static_cast<float>(summary.means[i]);
      }
    }
  }

  int64_t columns_, width_, rows_;
  Tasks tasks_;
  const RowLoops* loops_ = &row_loops();
};

Kernel prepare(const Signature& signature, ThreadPool& pool) {
  const Moments moments(signature, pool);
  return {moments, moments.scratch_bytes()};
}

const bool kAdded = add_kernels({{ONNXTRAIN_FOR_OP(kMoments), prepare}});

}  // namespace
}  // namespace onnxtrain::cpu
