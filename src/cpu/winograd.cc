#include "cpu/winograd.h"

#include "cpu/cache.h"
#include "cpu/packed_product.h"
#include "cpu/winograd_tiles.h"
#include "cpu/winograd_weight_grad.h"
#include "ops/conv.h"

// For each of the 36 points, the tiles' patches times the kernels is one matrix product. The
// smaller of those two operands is transformed whole and shared. Each task transforms its own part
// of the other, a piece at a time, so that it never leaves the cache.
namespace onnxtrain::cpu {
namespace {

class Winograd {
 public:
  Winograd(const Tiling& tiling, bool transposed, bool biased, ThreadPool& pool)
      : tiling_(tiling),
        transposed_(transposed),
        biased_(biased),
        pool_(&pool),
        depth_(tiling.source.channels),
        columns_(tiling.result.channels),
        width_(matrix_->tile_columns),
        panels_(ceil_div(columns_, width_)),
        shares_kernels_(columns_ <= tiling.count()) {
    const int64_t tiles = tiling.count();
    blocks_ = count_blocks(pool.threads());
    block_tiles_ = ceil_div(ceil_div(tiles, unit()), blocks_) * unit();
    // A piece that stays in the cache is shallow. Many tiles would then read and write their sums
    // too often, and make up for a deep piece that does not.
    piece_ = std::min<int64_t>(depth_, !shares_kernels_ && block_tiles_ > 32 ? 128 : 48);
    patch_stride_ = point_stride((shares_kernels_ ? block_tiles_ : tiles) * padded_floats(depth_));
    kernel_stride_ = point_stride((shares_kernels_ ? panels_ * depth_ : piece_) * width_);
    product_stride_ = point_stride(block_tiles_ * width_);
  }

  int64_t scratch_bytes() const {
    return float_bytes(shared_floats() + pool_->threads() * own_floats());
  }

  void operator()(Buffers buffers, std::byte* scratch) const {
    auto* shared = reinterpret_cast<float*>(scratch);
    std::fill_n(shared, padded_floats(depth_), 0.0F);
    if (shares_kernels_) {
      const int64_t pieces = ceil_div(depth_, piece_);
      pool_->run(panels_ * pieces, [&](int64_t task, int thread) {
        const Memory memory = memory_of(shared, thread);
        const int64_t first = task % pieces * piece_;
        transform_kernels(buffers, task / pieces, {first, std::min(depth_, first + piece_)}, memory,
                          memory.kernels.from((task / pieces * depth_ + first) * width_));
      });
      pool_->run(blocks_, [&](int64_t block, int thread) {
        run_block(buffers, block, memory_of(shared, thread));
      });
      return;
    }
    Tasks(*pool_, tiling_.count(), kWinogradPoints * patch_stride_ * 2)
        .run([&](Range tiles, int64_t) {
          const Memory memory = memory_of(shared, 0);
          transform_patches(buffers, tiles, memory,
                            memory.patches.from(tiles.begin * padded_floats(depth_)));
        });
    pool_->run(panels_ * blocks_, [&](int64_t task, int thread) {
      run_panel(buffers, task / blocks_, tiles_of(task % blocks_), memory_of(shared, thread));
    });
  }

 private:
  struct Memory {
    float* zeros;
    Points patches, kernels, products;
    float* taps;  // Packed, before their transform.
    float* discarded;
  };

  int64_t unit() const { return shares_kernels_ ? kTileRows : 1; }

  int64_t count_blocks(int64_t threads) const {
    const int64_t tiles = tiling_.count();
    const int64_t most_blocks = ceil_div(tiles, kTileRows);
    // Each block transforms the kernels again.
    if (!shares_kernels_)
      return std::max(ceil_div(tiles, 11 * kTileRows),
                      std::min(ceil_div(threads, panels_), most_blocks));
    // Each block reads the kernels again, so the further out they lie the longer it is.
    const int64_t kernel_bytes = float_bytes(kWinogradPoints * depth_ * panels_ * width_);
    const int64_t tile_rows = kernel_bytes < cache_bytes() * 5 / 8 ? 2
                              : kernel_bytes < (6 << 20)           ? 4
                                                                   : 8;
    return std::min(round_up(ceil_div(tiles, tile_rows * kTileRows), threads), most_blocks);
  }

  Range tiles_of(int64_t block) const { return part_of(tiling_.count(), blocks_, block, unit()); }

  int64_t shared_floats() const {
    return padded_floats(depth_) +
           kWinogradPoints * (shares_kernels_ ? kernel_stride_ : patch_stride_);
  }
  int64_t own_floats() const {
    return kWinogradPoints *
               ((shares_kernels_ ? patch_stride_ : kernel_stride_) + product_stride_) +
           tiling_.taps * tap_stride() + padded_floats(width_);
  }
  int64_t tap_stride() const { return point_stride(kPackedDepth * width_); }

  Memory memory_of(float* shared, int thread) const {
    float* whole = shared + padded_floats(depth_);
    float* products = shared + shared_floats() + thread * own_floats();
    float* taps = products + kWinogradPoints * product_stride_;
    float* discarded = taps + tiling_.taps * tap_stride();
    float* part = discarded + padded_floats(width_);
    return {shared,
            {shares_kernels_ ? part : whole, patch_stride_},
            {shares_kernels_ ? whole : part, kernel_stride_},
            {products, product_stride_},
            taps,
            discarded};
  }

  int64_t columns_of(int64_t panel) const { return std::min(width_, columns_ - panel * width_); }

  // The transposed convolution has the taps in reverse.
  Matrix tap_weights(Buffers buffers, int64_t tap) const {
    const float* weights = buffers.in<float>(1);
    if (!transposed_) return {weights + tap * depth_ * columns_, columns_, 1};
    return {weights + (tiling_.taps - 1 - tap) * depth_ * columns_, 1, depth_};
  }

  void transform_kernels(Buffers buffers, int64_t panel, Range depth, const Memory& memory,
                         Points points) const {
    Square taps{};
    for (int64_t first = depth.begin; first < depth.end; first += transposed_ ? kPackedDepth : 1) {
      const int64_t count = transposed_ ? std::min(kPackedDepth, depth.end - first) : 1;
      for (int64_t tap = 0; tap < tiling_.taps; ++tap) {
        const Matrix part = tap_weights(buffers, tap).from(first, panel * width_);
        taps[tap] = transposed_ ? memory.taps + tap * tap_stride() : const_cast<float*>(part.data);
        if (transposed_) matrix_->pack(part, count, columns_of(panel), taps[tap], 0);
      }
      tiling_.loops->from_kernel(taps, transposed_ ? count * width_ : columns_of(panel),
                                 points.from((first - depth.begin) * width_));
    }
  }

  void transform_patches(Buffers buffers, Range tiles, const Memory& memory, Points points) const {
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      tiling_.loops->from_patch(tiling_.patch(tile, buffers.in<float>(0), memory.zeros), depth_,
                                points.from((tile - tiles.begin) * padded_floats(depth_)));
    }
  }

  void write_tiles(Buffers buffers, Range tiles, int64_t panel, const Memory& memory) const {
    const float* bias = biased_ ? buffers.in<float>(2) + panel * width_ : nullptr;
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      tiling_.loops->to_tile(
          memory.products.from((tile - tiles.begin) * width_), columns_of(panel), bias,
          tiling_.tile(tile, buffers.out<float>() + panel * width_, memory.discarded));
    }
  }

  Product product_for(int64_t panel, Range tiles, int64_t depth, Lookahead& ahead) const {
    return {.a = {nullptr, padded_floats(depth_), 1},
            .c = {nullptr, width_},
            .rows = tiles.size(),
            .columns = round_up(columns_of(panel), matrix_->lanes),
            .depth = depth,
            .ahead = &ahead};
  }

  // With shared kernels: all the channels of some tiles.
  void run_block(Buffers buffers, int64_t block, const Memory& memory) const {
    const Range tiles = tiles_of(block);
    transform_patches(buffers, tiles, memory, memory.patches);
    Lookahead ahead;
    ahead.add(tiling_.tile_lines(tiles, buffers.out<float>()));
    if (block + 1 < blocks_)
      ahead.add(tiling_.patch_lines(tiles_of(block + 1), buffers.in<float>(0)));
    ahead.spread_over(kWinogradPoints * matrix_->time_for(tiles.size(), columns_, depth_));
    for (int64_t panel = 0; panel < panels_; ++panel) {
      Product product = product_for(panel, tiles, depth_, ahead);
      for (int64_t point = 0; point < kWinogradPoints; ++point) {
        product.a.data = memory.patches[point];
        product.b = memory.kernels[point] + panel * depth_ * width_;
        product.c.data = memory.products[point];
        matrix_->multiply(product);
      }
      write_tiles(buffers, tiles, panel, memory);
    }
  }

  // With shared patches: one panel of channels of some tiles.
  void run_panel(Buffers buffers, int64_t panel, Range tiles, const Memory& memory) const {
    Lookahead ahead;
    for (int64_t first = 0; first < depth_; first += piece_) {
      const Range depth{first, std::min(depth_, first + piece_)};
      transform_kernels(buffers, panel, depth, memory, memory.kernels);
      const int64_t next_panel = depth.end < depth_ ? panel : std::min(panel + 1, panels_ - 1);
      const Range next_depth{depth.end % depth_, std::min(depth_, depth.end % depth_ + piece_)};
      const Range next_columns{next_panel * width_, next_panel * width_ + columns_of(next_panel)};
      ahead.clear();
      for (int64_t tap = 0; tap < tiling_.taps; ++tap)
        ahead.add(region_of(tap_weights(buffers, tap), next_depth, next_columns));
      ahead.spread_over(kWinogradPoints *
                        matrix_->time_for(tiles.size(), columns_of(panel), depth.size()));
      Product product = product_for(panel, tiles, depth.size(), ahead);
      product.accumulate = first > 0;
      for (int64_t point = 0; point < kWinogradPoints; ++point) {
        product.a.data = memory.patches[point] + tiles.begin * product.a.row_stride + first;
        product.b = memory.kernels[point];
        product.c.data = memory.products[point];
        matrix_->multiply(product);
      }
    }
    write_tiles(buffers, tiles, panel, memory);
  }

  // So many rows of transposed taps stay in L1.
  static constexpr int64_t kPackedDepth = 16;

  const MatrixLoops* matrix_ = &matrix_loops();
  Tiling tiling_;
  bool transposed_, biased_;
  ThreadPool* pool_;
  int64_t depth_, columns_;
  int64_t width_, panels_;
  bool shares_kernels_;
  int64_t blocks_, block_tiles_;
  int64_t piece_;  // The depth of the kernels that are transformed at once.
  int64_t patch_stride_, kernel_stride_, product_stride_;
};

// In multiply-adds for each pair of channels. A point costs about as much to transform as to use
// with this many channels, or tiles.
bool gains(const Tiling& tiling) {
  constexpr double kTransformCost = 8;
  const auto tiles = static_cast<double>(tiling.count());
  const double per_tile = 1.1 + kTransformCost / static_cast<double>(tiling.source.channels) +
                          kTransformCost / static_cast<double>(tiling.result.channels);
  const int64_t pixels = tiling.result.count * tiling.result.height * tiling.result.width;
  return kWinogradPoints * (tiles * per_tile + kTransformCost) <
         static_cast<double>(tiling.taps * pixels);
}

}  // namespace

bool suits_winograd(const ops::Window& window, int64_t input_channels, int64_t output_channels) {
  constexpr int64_t kLeastChannels = 16;
  return (window.kernel == Shape{3, 3} || window.kernel == Shape{5, 5}) &&
         window.strides == Shape{1, 1} && window.dilations == Shape{1, 1} && window.groups == 1 &&
         std::min(input_channels, output_channels) >= kLeastChannels;
}

std::optional<Kernel> prepare_winograd(const Signature& signature, ThreadPool& pool) {
  const ops::WindowSizes window(signature);
  const bool transposed = signature.node->op == &ops::kConvInputGrad;
  const bool of_weights = signature.node->op == &ops::kConvWeightGrad;
  const auto margin = [&](int axis) {
    return transposed ? window.kernel[axis] - 1 - window.padding[axis] : window.padding[axis];
  };
  const Tiling tiling(Images(signature.inputs[0]),
                      Images(of_weights ? signature.inputs[1] : signature.outputs[0]),
                      window.kernel[2], margin(1), margin(2));
  if (!gains(tiling)) return std::nullopt;
  if (of_weights) return prepare_winograd_weight_grad(tiling, pool);
  const Winograd kernel(tiling, transposed, signature.inputs.size() > 2, pool);
  return Kernel{kernel, kernel.scratch_bytes()};
}

}  // namespace onnxtrain::cpu
