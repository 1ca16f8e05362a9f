#include "cpu/winograd_weight_grad.h"

#include "cpu/accumulate.h"
#include "cpu/cache.h"
#include "ops/elementwise.h"

// For each of the 36 points, the gradient is a product whose depth is the tiles. They are taken in
// rounds. With many tiles, each thread sums rounds of its own. With many channels, the threads
// share each round and divide the weights.
namespace onnxtrain::cpu {
namespace {

constexpr int64_t kPieceRows = 4 * kTileRows;

// The tiles of a round. Each round transforms its products back, which fewer would not pay for.
constexpr int64_t kLeastRound = 48;
constexpr int64_t kMostRound = 128;

class WeightGrad {
 public:
  WeightGrad(const Tiling& tiling, ThreadPool& pool)
      : tiling_(tiling),
        pool_(&pool),
        inputs_(tiling.source.channels),
        outputs_(tiling.result.channels),
        width_(matrix_->tile_columns),
        panels_(ceil_div(outputs_, width_)),
        owners_(tiling.count() >= pool.threads() * std::max(inputs_, outputs_) / 2 ? pool.threads()
                                                                                   : 1) {
    const int64_t tiles = ceil_div(tiling.count(), owners_);
    const int64_t in_cache = cache_bytes() / float_bytes(kWinogradPoints * (inputs_ + outputs_));
    const int64_t most =
        shares_rounds() ? kMostRound : std::clamp(in_cache, kLeastRound, kMostRound);
    rounds_ = ceil_div(tiles, most);
    round_tiles_ = ceil_div(tiles, rounds_);
    // With a spare cache line, since the products go down its columns.
    patch_row_ = padded_floats(inputs_ + int64_t{inputs_ % 128 == 0});
    patch_stride_ = point_stride(round_tiles_ * patch_row_);
    tile_stride_ = point_stride(panels_ * round_tiles_ * width_);
  }

  int64_t scratch_bytes() const {
    return float_bytes(zeros_floats() + owners_ * round_floats() + (owners_ - 1) * weight_floats() +
                       pool_->threads() * kWinogradPoints * product_stride());
  }

  void operator()(Buffers buffers, std::byte* scratch) const {
    auto* floats = reinterpret_cast<float*>(scratch);
    std::fill_n(floats, zeros_floats(), 0.0F);
    if (shares_rounds()) return share_rounds(buffers, floats);
    pool_->run(owners_, [&](int64_t owner, int thread) {
      own_rounds(buffers, memory_of(buffers, floats, owner, thread), owner);
    });
    const int64_t size = tiling_.taps * inputs_ * outputs_;
    Tasks(*pool_, size, size * owners_).run([&](Range part, int64_t) {
      for (int64_t owner = 1; owner < owners_; ++owner)
        add_(buffers.out<float>() + part.begin,
             memory_of(buffers, floats, owner, 0).sums + part.begin, part.size());
    });
  }

 private:
  struct Memory {
    float* zeros;
    Points patches, tiles, products;
    float* sums;
  };
  // Some input channels by a panel of output channels.
  struct Piece {
    int64_t panel = 0;
    Range rows;
  };

  bool shares_rounds() const { return owners_ < pool_->threads(); }
  int64_t zeros_floats() const { return padded_floats(std::max(inputs_, outputs_)); }
  int64_t round_floats() const { return kWinogradPoints * (patch_stride_ + tile_stride_); }
  int64_t weight_floats() const { return padded_floats(tiling_.taps * inputs_ * outputs_); }
  int64_t product_stride() const { return point_stride(kPieceRows * width_); }
  int64_t columns_of(int64_t panel) const { return std::min(width_, outputs_ - panel * width_); }
  int64_t pieces() const { return panels_ * ceil_div(inputs_, kPieceRows); }
  Range tiles_of(int64_t round) const { return part_of(tiling_.count(), owners_ * rounds_, round); }

  Memory memory_of(Buffers buffers, float* floats, int64_t owner, int thread) const {
    float* patches = floats + zeros_floats() + owner * round_floats();
    float* sums = floats + zeros_floats() + owners_ * round_floats();
    float* products =
        sums + (owners_ - 1) * weight_floats() + thread * kWinogradPoints * product_stride();
    return {floats,
            {patches, patch_stride_},
            {patches + kWinogradPoints * patch_stride_, tile_stride_},
            {products, product_stride()},
            owner == 0 ? buffers.out<float>() : sums + (owner - 1) * weight_floats()};
  }

  void share_rounds(Buffers buffers, float* floats) const {
    for (int64_t round = 0; round < rounds_; ++round) {
      const Range tiles = tiles_of(round);
      Tasks(*pool_, tiles.size(), round_floats() * 2).run([&](Range part, int64_t) {
        transform(buffers, memory_of(buffers, floats, 0, 0), tiles.begin, part);
      });
      pool_->run(pieces(), [&](int64_t index, int thread) {
        const Memory memory = memory_of(buffers, floats, 0, thread);
        const Piece piece = piece_at(index);
        Lookahead ahead;
        for (int64_t tap = 0; tap < tiling_.taps; ++tap)
          ahead.add(
              {sums_of(memory, piece, tap), piece.rows.size(), columns_of(piece.panel), outputs_});
        ahead.spread_over(kWinogradPoints * matrix_->time_for(kPieceRows, width_, tiles.size()));
        add_piece(memory, piece, tiles.size(), /*accumulate=*/round > 0, ahead);
      });
    }
  }

  void own_rounds(Buffers buffers, const Memory& memory, int64_t owner) const {
    for (int64_t round = owner * rounds_; round < (owner + 1) * rounds_; ++round) {
      const Range tiles = tiles_of(round);
      transform(buffers, memory, tiles.begin, {0, tiles.size()});
      const Range next = round + 1 < (owner + 1) * rounds_ ? tiles_of(round + 1) : Range();
      Lookahead ahead;
      ahead.add(tiling_.patch_lines(next, buffers.in<float>(0)));
      ahead.add(tiling_.tile_lines(next, buffers.in<float>(1)));
      ahead.spread_over(kWinogradPoints * matrix_->time_for(inputs_, outputs_, tiles.size()));
      for (int64_t index = 0; index < pieces(); ++index)
        add_piece(memory, piece_at(index), tiles.size(), /*accumulate=*/round > owner * rounds_,
                  ahead);
    }
  }

  // `part` counts from the round's first tile.
  void transform(Buffers buffers, const Memory& memory, int64_t first_tile, Range part) const {
    for (int64_t i = part.begin; i < part.end; ++i) {
      tiling_.loops->from_patch(tiling_.patch(first_tile + i, buffers.in<float>(0), memory.zeros),
                                inputs_, memory.patches.from(i * patch_row_));
      for (int64_t panel = 0; panel < panels_; ++panel) {
        tiling_.loops->from_tile(
            tiling_.tile(first_tile + i, buffers.in<float>(1) + panel * width_, memory.zeros),
            columns_of(panel), memory.tiles.from((panel * round_tiles_ + i) * width_));
      }
    }
  }

  Piece piece_at(int64_t index) const {
    const int64_t down = ceil_div(inputs_, kPieceRows);
    return {index / down,
            {index % down * kPieceRows, std::min(inputs_, (index % down + 1) * kPieceRows)}};
  }

  float* sums_of(const Memory& memory, const Piece& piece, int64_t tap) const {
    return memory.sums + (tap * inputs_ + piece.rows.begin) * outputs_ + piece.panel * width_;
  }

  void add_piece(const Memory& memory, const Piece& piece, int64_t tiles, bool accumulate,
                 Lookahead& ahead) const {
    Product product{.a = {nullptr, 1, patch_row_},
                    .c = {nullptr, width_},
                    .rows = piece.rows.size(),
                    .columns = round_up(columns_of(piece.panel), matrix_->lanes),
                    .depth = tiles,
                    .ahead = &ahead};
    for (int64_t point = 0; point < kWinogradPoints; ++point) {
      product.a.data = memory.patches[point] + piece.rows.begin;
      product.b = memory.tiles[point] + piece.panel * round_tiles_ * width_;
      product.c.data = memory.products[point];
      matrix_->multiply(product);
    }
    Square taps{};
    for (int64_t row = 0; row < piece.rows.size(); ++row) {
      for (int64_t tap = 0; tap < tiling_.taps; ++tap)
        taps[tap] = sums_of(memory, piece, tap) + row * outputs_;
      tiling_.loops->to_kernel(memory.products.from(row * width_), columns_of(piece.panel),
                               accumulate, taps);
    }
  }

  const MatrixLoops* matrix_ = &matrix_loops();
  Accumulate add_{ops::kAdd};
  Tiling tiling_;
  ThreadPool* pool_;
  int64_t inputs_, outputs_;
  int64_t width_, panels_;
  int64_t owners_;  // The threads that have rounds and sums of their own, or one.
  int64_t rounds_, round_tiles_;
  int64_t patch_row_, patch_stride_, tile_stride_;
};

}  // namespace

Kernel prepare_winograd_weight_grad(const Tiling& tiling, ThreadPool& pool) {
  const WeightGrad kernel(tiling, pool);
  return {kernel, kernel.scratch_bytes()};
}

}  // namespace onnxtrain::cpu
