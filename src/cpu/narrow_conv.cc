#include "cpu/narrow_conv.h"

#include "cpu/tap_sweep.h"
#include "ops/conv.h"

namespace onnxtrain::cpu {
namespace {

using ops::WindowSizes;

// As many of one group's result channels as a panel of B holds.
struct Panel {
  int64_t first_input;  // The group's first channel in the images.
  int64_t first_column, columns;
  int64_t column_in_group;
};

class NarrowStage : public Stage {
 public:
  Range reach(Range pixels) const override { return sweep_.reach(pixels); }

 protected:
  NarrowStage(const Signature& signature, const Layout& result, bool transposed)
      : window_(signature),
        channels_(signature.inputs[0].shape.back()),
        depth_(channels_ / window_.groups),
        columns_(result.shape.back() / window_.groups),
        sweep_({}, {}) {
    std::vector<Stencil> stencils = Stencil::of(window_, depth_, transposed);
    if (!transposed && has_whole_lines()) {
      depth_ *= std::exchange(window_.kernel[2], 1);
      stencils[0].kernel[2] = stencils[0].patches.taps[2] = 1;
    }
    taps_ = WindowSizes::volume(window_.kernel);
    thin_ = columns_ <= kThinColumns && depth_ >= loops_->tile_columns;
    sweep_ = {std::move(stencils), {.result = all_columns(), .tap = tap_floats()}};
    for (int64_t group = 0; group < window_.groups; ++group) {
      for (int64_t at = 0; at < columns_; at += loops_->tile_columns) {
        panels_.push_back({group * depth_, group * columns_ + at,
                           std::min(loops_->tile_columns, columns_ - at), at});
      }
    }
    sizes_.pixels = element_count(std::span(result.shape).first(result.rank() - 1));
    sizes_.work =
        result.shape[0] * sweep_.work() + sizes_.pixels * taps_ * depth_ * all_columns() / 8;
  }

  int64_t all_columns() const { return columns_ * window_.groups; }
  int64_t tap_floats() const { return depth_ * (thin_ ? columns_ : loops_->tile_columns); }

  const MatrixLoops* loops_ = &matrix_loops();
  WindowSizes window_;
  int64_t channels_;         // In each pixel of the images.
  int64_t depth_, columns_;  // What one tap of a group reads, and the group's result channels.
  int64_t taps_ = 0;
  bool thin_ = false;
  std::vector<Panel> panels_;
  TapSweep sweep_;

 private:
  // Whether the taps along the last axis are always inside and contiguous, and so count as one.
  bool has_whole_lines() const {
    return window_.groups == 1 && window_.dilations[2] == 1 && window_.padding[2] == 0 &&
           (window_.output[2] - 1) * window_.strides[2] + window_.kernel[2] <= window_.input[2];
  }
};

class NarrowConv final : public NarrowStage {
 public:
  NarrowConv(const Signature& signature, bool transposed)
      : NarrowStage(signature, signature.outputs[0], transposed),
        transposed_(transposed),
        biased_(signature.inputs.size() > 2) {
    sizes_.shared_bytes = float_bytes(padded_floats(std::ssize(panels_) * taps_ * tap_floats()));
    sizes_.own_bytes = sweep_.scratch_bytes();
  }

  void prepare(const Context& context) const override {
    auto* packed = reinterpret_cast<float*>(context.shared);
    for (const Panel& panel : panels_) {
      for (int64_t tap = 0; tap < taps_; ++tap, packed += tap_floats())
        pack_tap(context.buffers.in<float>(1) + tap * depth_ * all_columns(), panel, packed);
    }
  }

  void run(const Context& context, Range pixels) const override {
    const Buffers buffers = context.buffers;
    sweep_.for_each_run(pixels, context.own, [&](const TapRun& run, int64_t x, int64_t y) {
      const auto* packed = reinterpret_cast<const float*>(context.shared);
      for (const Panel& panel : panels_) {
        (thin_ ? loops_->multiply_thin : loops_->multiply)(
            {.a = {buffers.in<float>(0) + x + panel.first_input, run.x_step, 1},
             .b = std::exchange(packed, packed + taps_ * tap_floats()),
             .c = {buffers.out<float>() + y + panel.first_column, run.y_step},
             .rows = run.pixels,
             .columns = panel.columns,
             .depth = depth_,
             .bias = biased_ ? buffers.in<float>(2) + panel.first_column : nullptr,
             .segments = {run.taps, run.x_offsets, run.weight_offsets},
             .ahead = context.ahead});
      }
    });
  }

 private:
  void pack_tap(const float* weights, const Panel& panel, float* packed) const {
    const Matrix b =
        transposed_ ? Matrix{weights, 1, channels_}.from(panel.first_input, panel.column_in_group)
                    : Matrix{weights, all_columns(), 1}.from(0, panel.first_column);
    if (!thin_) return loops_->pack(b, depth_, panel.columns, packed, 0);
    for (int64_t column = 0; column < columns_; ++column) {
      for (int64_t k = 0; k < depth_; ++k) *packed++ = *b.from(k, column).data;
    }
  }

  bool transposed_, biased_;
};

// Here the product's depth is the pixels of y, a chunk at a time, and each line is a segment.
class NarrowWeightGrad final : public NarrowStage {
 public:
  explicit NarrowWeightGrad(const Signature& signature)
      : NarrowStage(signature, signature.inputs[1], /*transposed=*/false),
        size_(signature.outputs[0].size()),
        width_(window_.output[2]) {
    sizes_.own_bytes = float_bytes(padded_floats(size_) + kChunk * loops_->tile_columns);
    sizes_.tasks_per_thread = 1;
  }

  void begin_task(const Context& context) const override {
    std::fill_n(context.own_floats(), size_, 0.0F);
  }

  void run(const Context& context, Range pixels) const override {
    while (pixels.size() > 0) {
      const int64_t line = pixels.begin / width_;
      const int64_t place = pixels.begin % width_;
      const int64_t most = std::min(kChunk, pixels.size());
      const Chunk chunk = place == 0 && most >= width_
                              ? Chunk{{line, line + most / width_}, {0, width_}}
                              : Chunk{{line, line + 1}, {place, std::min(place + most, width_)}};
      add_chunk(context, chunk);
      pixels.begin += chunk.lines.size() * chunk.places.size();
    }
  }

  void finish(const Context& context, int64_t tasks) const override {
    std::copy_n(add_up(context, tasks, 0, size_), size_, context.buffers.out<float>());
  }

 private:
  static constexpr int64_t kChunk = 128;

  // Some whole lines, or a part of one.
  struct Chunk {
    Range lines, places;
  };

  void add_chunk(const Context& context, const Chunk& chunk) const {
    float* sums = context.own_floats();
    float* packed = sums + padded_floats(size_);
    const float* y = context.buffers.in<float>(1) +
                     (chunk.lines.begin * width_ + chunk.places.begin) * all_columns();
    for (const Panel& panel : panels_) {
      Product product{.a = {context.buffers.in<float>(0) + panel.first_input, 1,
                            window_.strides[2] * channels_},
                      .b = y + panel.first_column,
                      .rows = depth_,
                      .columns = panel.columns,
                      .accumulate = true,
                      .b_row_stride = all_columns(),
                      .ahead = context.ahead};
      if (panel.columns % loops_->lanes != 0 || panels_.size() > 1) {
        loops_->pack({product.b, all_columns(), 1}, chunk.lines.size() * chunk.places.size(),
                     panel.columns, packed, 0);
        product.b = packed;
        product.b_row_stride = loops_->tile_columns;
      }
      for (int64_t tap = 0; tap < taps_; ++tap) {
        product.c = RowSpan{sums, all_columns()}.from(tap * depth_, panel.first_column);
        add_tap(chunk, WindowSizes::unravel(tap, window_.kernel), product);
      }
    }
  }

  void add_tap(const Chunk& chunk, const Triple& tap, Product& product) const {
    const auto source = [&](int axis, int64_t place) {
      return place * window_.strides[axis] + tap[axis] * window_.dilations[axis] -
             window_.padding[axis];
    };
    // The first place along a line whose tap is at least at `pixel`.
    const auto reaching = [&](int64_t pixel) {
      return std::clamp(-floor_div(source(2, 0) - pixel, window_.strides[2]), chunk.places.begin,
                        chunk.places.end);
    };
    const Range places{reaching(0), reaching(window_.input[2])};
    std::array<int64_t, kChunk> x_offsets, y_offsets;  // NOLINT(*-member-init): `count` are set.
    int64_t count = 0;
    GridCursor line({window_.output[0], window_.output[1], 1}, chunk.lines.begin);
    for (int64_t i = 0; i < chunk.lines.size() && places.size() > 0; ++i, line.advance()) {
      const int64_t z = source(0, line.place[0]);
      const int64_t y = source(1, line.place[1]);
      if (z < 0 || z >= window_.input[0] || y < 0 || y >= window_.input[1]) continue;
      const int64_t start =
          ((line.image * window_.input[0] + z) * window_.input[1] + y) * window_.input[2];
      x_offsets[count] = (start + source(2, places.begin)) * channels_;
      y_offsets[count++] = (i * width_ + places.begin - chunk.places.begin) * product.b_row_stride;
    }
    product.depth = places.size();
    product.segments = {count, x_offsets.data(), y_offsets.data()};
    loops_->multiply(product);
  }

  int64_t size_, width_;
};

}  // namespace

// Beyond these, each gathered element is used often enough to pay for its copy.
bool is_narrow(int64_t read_channels, int64_t result_channels) {
  return result_channels <= 32 || (read_channels <= ops::kFewChannels && result_channels <= 128);
}

StagePointer narrow_conv_stage(const Signature& signature, bool transposed) {
  return std::make_shared<NarrowConv>(signature, transposed);
}

StagePointer narrow_weight_grad_stage(const Signature& signature) {
  return std::make_shared<NarrowWeightGrad>(signature);
}

}  // namespace onnxtrain::cpu
