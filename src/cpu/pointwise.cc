#include "cpu/pointwise.h"

#include "cpu/packed_product.h"

namespace onnxtrain::cpu {
namespace {

Stage::Sizes sizes_for(const Layout& images, int64_t other_channels) {
  const int64_t pixels = element_count(std::span(images.shape).first(images.rank() - 1));
  return {.pixels = pixels, .work = images.size() * (2 + other_channels / 8)};
}

class Pointwise final : public Stage {
 public:
  Pointwise(const Signature& signature, bool transposed)
      : depth_(signature.inputs[0].shape.back()),
        columns_(signature.outputs[0].shape.back()),
        transposed_(transposed),
        biased_(signature.inputs.size() > 2),
        product_(depth_, columns_, matrix_loops(signature.attrs().dtype)) {
    sizes_ = sizes_for(signature.inputs[0], columns_);
    sizes_.shared_bytes = float_bytes(product_.packed_floats());
  }

  void prepare(const Context& context) const override {
    const float* weights = context.buffers.in<float>(1);
    product_.pack(transposed_ ? Matrix{weights, 1, depth_} : Matrix{weights, columns_, 1},
                  reinterpret_cast<float*>(context.shared));
  }

  void run(const Context& context, Range pixels) const override {
    // So many rows that they stay in L1 while they meet each panel in turn.
    constexpr int64_t kMostRows = 8 * kTileRows;
    const Buffers buffers = context.buffers;
    for (int64_t first = pixels.begin; first < pixels.end; first += kMostRows) {
      product_.multiply({.a = {buffers.in<float>(0) + first * depth_, depth_, 1},
                         .rows = std::min(kMostRows, pixels.end - first),
                         .packed = reinterpret_cast<const float*>(context.shared),
                         .c = {buffers.out<float>() + first * columns_, columns_},
                         .bias = biased_ ? buffers.in<float>(2) : nullptr,
                         .ahead = context.ahead});
    }
  }

 private:
  int64_t depth_, columns_;
  bool transposed_, biased_;
  PackedProduct product_;
};

// Each task sums the gradient for its own pixels. It sums the transpose, if the input's channels
// fill the vectors better than the output's.
class PointwiseWeightGrad final : public Stage {
 public:
  explicit PointwiseWeightGrad(const Signature& signature)
      : loops_(&matrix_loops(signature.attrs().dtype)),
        swapped_(idle_share(signature.inputs[0].shape.back()) <
                 idle_share(signature.inputs[1].shape.back())),
        rows_(signature.inputs[swapped_ ? 1 : 0].shape.back()),
        columns_(signature.inputs[swapped_ ? 0 : 1].shape.back()) {
    sizes_ = sizes_for(signature.inputs[swapped_ ? 1 : 0], columns_);
    sizes_.own_bytes = float_bytes(padded_floats(rows_ * columns_) + kDepth * loops_->tile_columns);
    sizes_.tasks_per_thread = sizes_.pixels < 8192 ? 1 : 2;
  }

  void begin_task(const Context& context) const override {
    std::fill_n(context.own_floats(), rows_ * columns_, 0.0F);
  }

  void run(const Context& context, Range pixels) const override {
    const int64_t blocks = ceil_div(pixels.size(), kDepth);
    for (int64_t block = 0; block < blocks; ++block) {
      const Range part = part_of(pixels.size(), blocks, block);
      for (int64_t column = 0; column < columns_; column += loops_->tile_columns)
        add_panel(context, {pixels.begin + part.begin, pixels.begin + part.end}, column);
    }
  }

  void finish(const Context& context, int64_t tasks) const override {
    const float* sums = add_up(context, tasks, 0, rows_ * columns_);
    auto* result = context.buffers.out<float>();
    if (swapped_) return matrix_loops().transpose(sums, columns_, result, rows_, rows_, columns_);
    std::copy_n(sums, rows_ * columns_, result);
  }

 private:
  // The pixels of a panel that fit in L1.
  static constexpr int64_t kDepth = 96;

  // A tile of one vector does half the work for its loads.
  double idle_share(int64_t columns) const {
    const int64_t last = columns % loops_->tile_columns;
    const int64_t computed =
        columns - last +
        (last == 0 ? 0 : std::max(round_up(last, loops_->lanes), 3 * loops_->lanes / 2));
    return static_cast<double>(computed + 1) / static_cast<double>(columns + 1);
  }

  void add_panel(const Context& context, Range pixels, int64_t column) const {
    Product product{
        .a = {context.buffers.in<float>(swapped_ ? 1 : 0) + pixels.begin * rows_, 1, rows_},
        .b = context.buffers.in<float>(swapped_ ? 0 : 1) + pixels.begin * columns_ + column,
        .c = {context.own_floats() + column, columns_},
        .rows = rows_,
        .columns = std::min(loops_->tile_columns, columns_ - column),
        .depth = pixels.size(),
        .accumulate = true,
        .b_row_stride = columns_,
        .ahead = context.ahead};
    if (loops_->rounds || product.columns % loops_->lanes != 0 || rows_ > 8 * kTileRows) {
      float* packed = context.own_floats() + padded_floats(rows_ * columns_);
      loops_->pack({product.b, columns_, 1}, product.depth, product.columns, packed, 0);
      product.b = packed;
      product.b_row_stride = 0;
    }
    loops_->multiply(product);
  }

  const MatrixLoops* loops_;
  bool swapped_;
  int64_t rows_, columns_;
};

}  // namespace

StagePointer pointwise_stage(const Signature& signature, bool transposed) {
  return std::make_shared<Pointwise>(signature, transposed);
}

StagePointer pointwise_weight_grad_stage(const Signature& signature) {
  return std::make_shared<PointwiseWeightGrad>(signature);
}

}  // namespace onnxtrain::cpu
