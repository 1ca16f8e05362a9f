#include "cpu/narrow_conv.h"

#include "cpu/accumulate.h"
#include "cpu/tap_sweep.h"
#include "ops/elementwise.h"

namespace onnxtrain::cpu {
namespace {

using ops::WindowSizes;

// Multiplies `rows` rows, of which the first has its result at `c`.
void multiply_rows(void (*multiply)(const TileRow&), TileRow tiles, int64_t rows, float* c,
                   int64_t c_stride) {
  for (int64_t first = 0; first < rows; first += kTileRows) {
    tiles.rows = std::min<int64_t>(kTileRows, rows - first);
    for (int64_t i = 0; i < tiles.rows; ++i) tiles.c[i] = c + (first + i) * c_stride;
    multiply(tiles);
    tiles.a += kTileRows * tiles.a_row_stride;
  }
}

// As many of one group's result channels as a panel of B holds.
struct Panel {
  int64_t first_input;  // The group's first channel in the images.
  int64_t first_column, columns;
  int64_t column_in_group;
};

struct Panels {
  WindowSizes window;
  int64_t images;
  int64_t depth, columns;  // The channels in a group of the images, and of the result.
  int64_t taps;
  const MatrixLoops* loops = &matrix_loops();
  std::vector<Panel> panels;

  Panels(const Signature& signature, const Layout& result)
      : window(signature),
        images(result.shape[0]),
        depth(signature.inputs[0].shape.back() / window.groups),
        columns(result.shape.back() / window.groups),
        taps(WindowSizes::volume(window.kernel)) {
    for (int64_t group = 0; group < window.groups; ++group) {
      for (int64_t at = 0; at < columns; at += loops->tile_columns) {
        panels.push_back(
            {group * depth, group * columns + at, std::min(loops->tile_columns, columns - at), at});
      }
    }
  }

  int64_t all_columns() const { return columns * window.groups; }
  int64_t packed_taps() const { return std::ssize(panels) * taps; }
};

class NarrowConv : Panels {
 public:
  NarrowConv(const Signature& signature, bool transposed, ThreadPool& pool)
      : Panels(signature, signature.outputs[0]),
        transposed_(transposed),
        biased_(signature.inputs.size() > 2),
        thin_(columns <= kThinColumns && depth >= loops->tile_columns),
        packing_(pool, packed_taps(), packed_taps() * tap_floats()),
        sweep_(Stencil::of(window, depth, transposed), images,
               {.result = all_columns(), .tap = tap_floats()}, pool) {}

  int64_t scratch_bytes() const { return packed_bytes() + sweep_.scratch_bytes(); }

  void operator()(Buffers buffers, std::byte* scratch) const {
    auto* packed = reinterpret_cast<float*>(scratch);
    pack(buffers.in<float>(1), packed);
    sweep_.for_each_run(scratch + packed_bytes(), [&](const TapRun& run, int64_t x, int64_t y,
                                                      int64_t) {
      for (int64_t i = 0; i < std::ssize(panels); ++i) {
        const Panel& panel = panels[i];
        const TileRow tiles{.a = buffers.in<float>(0) + x + panel.first_input,
                            .a_row_stride = run.x_step,
                            .a_depth_stride = 1,
                            .b = packed + i * taps * tap_floats(),
                            .columns = panel.columns,
                            .depth = depth,
                            .bias = biased_ ? buffers.in<float>(2) + panel.first_column : nullptr,
                            .segments = {run.taps, run.x_offsets, run.weight_offsets}};
        multiply_rows(thin_ ? loops->multiply_thin : loops->multiply, tiles, run.pixels,
                      buffers.out<float>() + y + panel.first_column, run.y_step);
      }
    });
  }

 private:
  int64_t tap_floats() const { return depth * (thin_ ? columns : loops->tile_columns); }
  int64_t packed_bytes() const { return float_bytes(padded_floats(packed_taps() * tap_floats())); }

  void pack_tap(const float* weights, const Panel& panel, float* packed) const {
    const Matrix b = transposed_ ? Matrix{weights, 1, depth * window.groups}.from(
                                       panel.first_input, panel.column_in_group)
                                 : Matrix{weights, all_columns(), 1}.from(0, panel.first_column);
    if (!thin_) return loops->pack(b, depth, panel.columns, packed, 0);
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t k = 0; k < depth; ++k) *packed++ = *b.from(k, column).data;
    }
  }

  void pack(const float* weights, float* packed) const {
    packing_.run([&](Range part, int64_t) {
      for (int64_t i = part.begin; i < part.end; ++i) {
        pack_tap(weights + i % taps * depth * all_columns(), panels[i / taps],
                 packed + i * tap_floats());
      }
    });
  }

  bool transposed_, biased_, thin_;
  Tasks packing_;
  TapSweep sweep_;
};

// Here the product's depth is the pixels of y, a chunk at a time, and each line is a segment.
class NarrowWeightGrad : Panels {
 public:
  NarrowWeightGrad(const Signature& signature, ThreadPool& pool)
      : Panels(signature, signature.inputs[1]),
        size_(signature.outputs[0].size()),
        width_(window.output[2]),
        lines_(images * window.output[0] * window.output[1]),
        chunk_lines_(std::max<int64_t>(kChunk / width_, 1)),
        chunks_per_line_(ceil_div(width_, kChunk)),
        tasks_(pool, ceil_div(lines_, chunk_lines_) * chunks_per_line_, lines_ * width_ * size_ / 4,
               /*most_per_thread=*/1) {}

  int64_t scratch_bytes() const { return float_bytes(tasks_.count() * task_floats()); }

  void operator()(Buffers buffers, std::byte* scratch) const {
    auto* floats = reinterpret_cast<float*>(scratch);
    tasks_.run([&](Range chunks, int64_t task) {
      float* sums = floats + task * task_floats();
      std::fill_n(sums, size_, 0.0F);
      for (int64_t i = chunks.begin; i < chunks.end; ++i) {
        add_chunk(buffers, chunk_at(i), sums + padded_floats(size_), sums);
      }
    });
    std::copy_n(floats, size_, buffers.out<float>());
    for (int64_t task = 1; task < tasks_.count(); ++task)
      add_(buffers.out<float>(), floats + task * task_floats(), size_);
  }

 private:
  static constexpr int64_t kChunk = 256;

  // Some whole lines, or a part of one.
  struct Chunk {
    Range lines, places;
  };

  int64_t task_floats() const { return padded_floats(size_) + kChunk * loops->tile_columns; }

  Chunk chunk_at(int64_t index) const {
    const int64_t line = index / chunks_per_line_ * chunk_lines_;
    const int64_t place = index % chunks_per_line_ * kChunk;
    return {{line, std::min(line + chunk_lines_, lines_)},
            {place, std::min(place + kChunk, width_)}};
  }

  void add_chunk(Buffers buffers, const Chunk& chunk, float* packed, float* sums) const {
    const float* y =
        buffers.in<float>(1) + (chunk.lines.begin * width_ + chunk.places.begin) * all_columns();
    for (const Panel& panel : panels) {
      loops->pack({y + panel.first_column, all_columns(), 1},
                  chunk.lines.size() * chunk.places.size(), panel.columns, packed, 0);
      const TileRow tiles{.a = buffers.in<float>(0) + panel.first_input,
                          .a_row_stride = 1,
                          .a_depth_stride = window.strides[2] * depth * window.groups,
                          .b = packed,
                          .columns = panel.columns,
                          .accumulate = true};
      for (int64_t tap = 0; tap < taps; ++tap) {
        add_tap(chunk, WindowSizes::unravel(tap, window.kernel), tiles,
                sums + tap * depth * all_columns() + panel.first_column);
      }
    }
  }

  void add_tap(const Chunk& chunk, const Triple& tap, TileRow tiles, float* sums) const {
    const auto source = [&](int axis, int64_t place) {
      return place * window.strides[axis] + tap[axis] * window.dilations[axis] -
             window.padding[axis];
    };
    // The first place along a line whose tap is at least at `pixel`.
    const auto reaching = [&](int64_t pixel) {
      return std::clamp(-floor_div(source(2, 0) - pixel, window.strides[2]), chunk.places.begin,
                        chunk.places.end);
    };
    const Range places{reaching(0), reaching(window.input[2])};
    const int64_t channels = depth * window.groups;
    std::array<int64_t, kChunk> x_offsets, y_offsets;  // NOLINT(*-member-init): `count` are set.
    int64_t count = 0;
    GridCursor line({window.output[0], window.output[1], 1}, chunk.lines.begin);
    for (int64_t i = 0; i < chunk.lines.size() && places.size() > 0; ++i, line.advance()) {
      const int64_t z = source(0, line.place[0]);
      const int64_t y = source(1, line.place[1]);
      if (z < 0 || z >= window.input[0] || y < 0 || y >= window.input[1]) continue;
      const int64_t start =
          ((line.image * window.input[0] + z) * window.input[1] + y) * window.input[2];
      x_offsets[count] = (start + source(2, places.begin)) * channels;
      y_offsets[count++] = (i * width_ + places.begin - chunk.places.begin) * loops->tile_columns;
    }
    tiles.depth = places.size();
    tiles.segments = {count, x_offsets.data(), y_offsets.data()};
    multiply_rows(loops->multiply, tiles, depth, sums, all_columns());
  }

  int64_t size_, width_, lines_, chunk_lines_, chunks_per_line_;
  Tasks tasks_;
  Accumulate add_{ops::kAdd};
};

template <class Runner>
Kernel kernel_of(Runner runner) {
  const int64_t scratch_bytes = runner.scratch_bytes();
  return {std::move(runner), scratch_bytes};
}

}  // namespace

// Beyond this, each gathered element is used often enough to pay for its copy.
bool is_narrow(int64_t columns) { return columns <= 32; }

Kernel prepare_narrow_conv(const Signature& signature, bool transposed, ThreadPool& pool) {
  return kernel_of(NarrowConv(signature, transposed, pool));
}

Kernel prepare_narrow_weight_grad(const Signature& signature, ThreadPool& pool) {
  return kernel_of(NarrowWeightGrad(signature, pool));
}

}  // namespace onnxtrain::cpu
