#include <cmath>
#include <numeric>

#include "cpu/kernels.h"
#include "cpu/simd/simd.h"
#include "cpu/tasks.h"
#include "ops/norm.h"

// Group normalisation of channels-last images. The sweeps work on each channel, and between them
// the channels' sums are combined by group.
namespace onnxtrain::cpu {
namespace {

// Some whole groups of one image, with room for a few numbers for each of their channels.
struct Part {
  Columns columns;
  int64_t element, channel, statistic;  // Where it starts in each kind of array.
  float *center, *sums, *products, *slope, *offset, *gain;
};

class Groups {
 public:
  Groups(const Layout& x, const Layout& statistic, ThreadPool& pool)
      : pixels_(x.shape[1]),
        channels_(x.shape[2]),
        groups_(statistic.shape[1]),
        // Threads that share an image share its cache lines, so images are cut only as needed.
        tasks_(pool, statistic.size(), x.size() * 4, /*most_per_thread=*/1) {}

  int64_t width() const { return channels_ / groups_; }
  float elements() const { return static_cast<float>(pixels_ * width()); }
  int64_t scratch_bytes() const { return float_bytes(tasks_.count() * kArrays * stride()); }

  // The mean over a group's elements, given each of its channels' sums.
  float mean(const float* sums) const {
    return std::accumulate(sums, sums + width(), 0.0F) / elements();
  }

  template <class Body>
  void for_each_part(const float* x, std::byte* scratch, const Body& body) const {
    tasks_.run([&](Range owned, int64_t task) {
      const auto array = [&](int64_t which) {
        return reinterpret_cast<float*>(scratch) + (task * kArrays + which) * stride();
      };
      for (int64_t first = owned.begin; first < owned.end;) {
        const int64_t count = std::min(owned.end - first, groups_ - first % groups_);
        const int64_t channel = first % groups_ * width();
        const int64_t element = first / groups_ * pixels_ * channels_ + channel;
        body(Part{{x + element, array(0), pixels_, count * width(), channels_},
                  element,
                  channel,
                  first,
                  array(0),
                  array(1),
                  array(2),
                  array(3),
                  array(4),
                  array(5)});
        first += count;
      }
    });
  }

  // Calls body(first channel within the part, index of the statistics) for each group.
  template <class Body>
  void for_each_group(const Part& part, const Body& body) const {
    for (int64_t c = 0, index = part.statistic; c < part.columns.width; c += width())
      body(c, index++);
  }

 private:
  static constexpr int64_t kArrays = 6;

  int64_t stride() const { return padded_floats(channels_); }

  int64_t pixels_, channels_, groups_;
  Tasks tasks_;
};

void sum_columns(const RowLoops& loops, const Part& part, const float* g) {
  std::fill_n(part.sums, part.columns.width, 0.0F);
  std::fill_n(part.products, part.columns.width, 0.0F);
  loops.column_sums(part.columns, g, part.sums, part.products);
}

void normalize(const Groups& groups, const RowLoops& loops, const Part& part, float epsilon,
               Buffers buffers) {
  std::fill_n(part.center, part.columns.width, 0.0F);
  sum_columns(loops, part, nullptr);
  groups.for_each_group(part, [&](int64_t first, int64_t) {
    std::fill_n(part.center + first, groups.width(), groups.mean(part.sums + first));
  });
  sum_columns(loops, part, nullptr);
  groups.for_each_group(part, [&](int64_t first, int64_t index) {
    // The second sweep also finds the rounding error of the first.
    const float error = groups.mean(part.sums + first);
    const float mean = buffers.out<float>(1)[index] = part.center[first] + error;
    const float variance = std::max(groups.mean(part.products + first) - error * error, 0.0F);
    const float inverse_deviation = buffers.out<float>(2)[index] =
        1 / std::sqrt(variance + epsilon);
    for (int64_t c = first; c < first + groups.width(); ++c) {
      part.center[c] = mean;
      part.slope[c] = buffers.in<float>(1)[part.channel + c] * inverse_deviation;
    }
  });
  loops.column_affine(part.columns, part.slope, buffers.in<float>(2) + part.channel, nullptr,
                      nullptr, buffers.out<float>(0) + part.element);
}

void differentiate(const Groups& groups, const RowLoops& loops, const Part& part, Buffers buffers) {
  const float* g = buffers.in<float>(0) + part.element;
  float* dscale = buffers.out<float>(1) + part.statistic * groups.width();
  float* dbias = buffers.out<float>(2) + part.statistic * groups.width();
  groups.for_each_group(part, [&](int64_t first, int64_t index) {
    std::fill_n(part.center + first, groups.width(), buffers.in<float>(3)[index]);
  });
  sum_columns(loops, part, g);
  groups.for_each_group(part, [&](int64_t first, int64_t index) {
    const float inverse_deviation = buffers.in<float>(4)[index];
    for (int64_t c = first; c < first + groups.width(); ++c) {
      part.gain[c] = buffers.in<float>(2)[part.channel + c] * inverse_deviation;
      dbias[c] = part.sums[c];
      dscale[c] = part.products[c] * inverse_deviation;
      part.sums[c] *= part.gain[c];
      part.products[c] = dscale[c] * part.gain[c] * inverse_deviation;
    }
    std::fill_n(part.slope + first, groups.width(), -groups.mean(part.products + first));
    std::fill_n(part.offset + first, groups.width(), -groups.mean(part.sums + first));
  });
  loops.column_affine(part.columns, part.slope, part.offset, g, part.gain,
                      buffers.out<float>(0) + part.element);
}

Kernel prepare_forward(const Signature& signature, ThreadPool& pool) {
  const Groups groups(signature.inputs[0], signature.outputs[1], pool);
  const auto epsilon = static_cast<float>(signature.attrs().floats[0]);
  return {[=, loops = &row_loops()](Buffers buffers, std::byte* scratch) {
            groups.for_each_part(buffers.in<float>(0), scratch, [&](const Part& part) {
              normalize(groups, *loops, part, epsilon, buffers);
            });
          },
          groups.scratch_bytes()};
}

Kernel prepare_backward(const Signature& signature, ThreadPool& pool) {
  const Groups groups(signature.inputs[1], signature.inputs[3], pool);
  return {[=, loops = &row_loops()](Buffers buffers, std::byte* scratch) {
            groups.for_each_part(buffers.in<float>(1), scratch, [&](const Part& part) {
              differentiate(groups, *loops, part, buffers);
            });
          },
          groups.scratch_bytes()};
}

// The last sweep reads each element of the image, and of its gradient, before it writes it.
bool overwrites_image(const Node& node, int output, int input) {
  return output == 0 && node.inputs[input].rank() == 3;
}

const bool kAdded = add_kernels({
    {.op = ONNXTRAIN_FOR_OP(kGroupNorm),
     .prepare = prepare_forward,
     .may_overwrite = overwrites_image},
    {.op = ONNXTRAIN_FOR_OP(kGroupNormGrad),
     .prepare = prepare_backward,
     .may_overwrite = overwrites_image},
});

}  // namespace
}  // namespace onnxtrain::cpu
