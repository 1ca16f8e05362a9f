#include "cpu/patch_conv.h"

#include "cpu/gemm.h"
#include "cpu/patches.h"

namespace onnxtrain::cpu {
namespace {

using ops::WindowSizes;

struct Conv {
  WindowSizes window;
  int64_t images;
  int64_t inputs;   // Channels in each group.
  int64_t outputs;  // Likewise.
  Patches patches;  // Of x.

  Conv(const Signature& signature, const Layout& x, const Layout& y)
      : window(signature),
        images(x.shape[0]),
        inputs(x.shape.back() / window.groups),
        outputs(y.shape.back() / window.groups),
        patches(Stencil::forward(window, inputs).patches) {}

  int64_t all_outputs() const { return outputs * window.groups; }
  int64_t output_pixels() const { return images * WindowSizes::volume(window.output); }
};

// Whether the patches are the image itself, as for a 1x1 kernel.
bool is_pointwise(const Patches& patches) {
  return patches.taps == Triple{1, 1, 1} && patches.strides == Triple{1, 1, 1} &&
         patches.offsets == Triple{} && patches.grid == patches.image;
}

LeftAccess row_access(const Patches& patches) {
  return is_pointwise(patches) ? LeftAccess::kInPlace : LeftAccess::kGatherRows;
}

// The patches of a pointwise convolution are the images themselves.
std::optional<Matrix> patches_in_place(const Patches& patches, const float* images) {
  if (!is_pointwise(patches)) return std::nullopt;
  return Matrix{images, patches.pixel_stride, 1};
}

void gather_patches(const Patches& patches, const float* images, Range pixels, Range columns,
                    float* block, int64_t stride) {
  if (pixels.size() == 0) return;
  Patches::Reader reader(patches, images, pixels.begin, columns);
  for (int64_t i = 0; i < pixels.size(); ++i) reader.read_next(block + i * stride);
}

// In the forward pass and the weight gradient, B and C both have a column for each output channel.
class ByOutputChannel : public Operands {
 public:
  ByOutputChannel(const Conv& conv, Buffers buffers) : conv_(conv), buffers_(buffers) {}

  std::optional<Matrix> right(int64_t group) const override {
    return Matrix{buffers_.in<float>(1) + group * conv_.outputs, conv_.all_outputs(), 1};
  }

  std::optional<RowSpan> result(int64_t group) const override {
    return RowSpan{buffers_.out<float>() + group * conv_.outputs, conv_.all_outputs()};
  }

 protected:
  ~ByOutputChannel() = default;

  const float* x(int64_t group) const { return buffers_.in<float>(0) + group * conv_.inputs; }

  const Conv& conv_;
  Buffers buffers_;
};

// y = patches(x) weights
class Forward final : public ByOutputChannel {
 public:
  Forward(const Conv& conv, Buffers buffers, bool biased)
      : ByOutputChannel(conv, buffers), biased_(biased) {}

  std::optional<Matrix> left(int64_t group) const override {
    return patches_in_place(conv_.patches, x(group));
  }

  void gather_left(int64_t group, Range rows, Range depth, float* block,
                   int64_t stride) const override {
    gather_patches(conv_.patches, x(group), rows, depth, block, stride);
  }

  const float* bias(int64_t group) const override {
    return biased_ ? buffers_.in<float>(2) + group * conv_.outputs : nullptr;
  }

 private:
  bool biased_;
};

// weights = transpose(patches(x)) y
class WeightGrad final : public ByOutputChannel {
 public:
  using ByOutputChannel::ByOutputChannel;

  std::optional<Matrix> left(int64_t group) const override {
    if (!is_pointwise(conv_.patches)) return std::nullopt;
    return Matrix{x(group), 1, conv_.patches.pixel_stride};
  }

  void gather_left(int64_t group, Range rows, Range depth, float* block,
                   int64_t stride) const override {
    gather_patches(conv_.patches, x(group), depth, rows, block, stride);
  }
};

// x = patches(y) transpose(weights), for one phase.
class InputGrad final : public Operands {
 public:
  InputGrad(const Conv& conv, const Stencil& phase, const MatrixLoops& loops, Buffers buffers)
      : conv_(conv), phase_(phase), loops_(loops), buffers_(buffers) {}

  std::optional<Matrix> left(int64_t group) const override {
    return patches_in_place(phase_.patches, y(group));
  }

  void gather_left(int64_t group, Range rows, Range depth, float* block,
                   int64_t stride) const override {
    gather_patches(phase_.patches, y(group), rows, depth, block, stride);
  }

  void pack_right(int64_t group, Range depth, Range columns, float* packed) const override {
    for (int64_t k = depth.begin; k < depth.end;) {
      const int64_t channel = k % conv_.outputs;
      const int64_t count = std::min(depth.end - k, conv_.outputs - channel);
      const int64_t tap =
          phase_.kernel_tap(WindowSizes::unravel(k / conv_.outputs, phase_.patches.taps));
      const Matrix b{buffers_.in<float>(1) + group * conv_.outputs, 1, conv_.all_outputs()};
      loops_.pack(b.from(channel, tap * conv_.inputs + columns.begin), count, columns.size(),
                  packed + loops_.panel_floats(k - depth.begin), loops_.panel_floats(depth.size()));
      k += count;
    }
  }

  void locate(int64_t group, Range rows, float** addresses) const override {
    GridCursor cursor(phase_.patches.grid, rows.begin);
    for (int64_t row = 0; row < rows.size(); ++row, cursor.advance()) {
      const int64_t pixel = phase_.result_pixel(cursor.image, cursor.place);
      addresses[row] = buffers_.out<float>() + (pixel * conv_.window.groups + group) * conv_.inputs;
    }
  }

 private:
  const float* y(int64_t group) const { return buffers_.in<float>(0) + group * conv_.outputs; }

  const Conv& conv_;
  const Stencil& phase_;
  const MatrixLoops& loops_;
  Buffers buffers_;
};

}  // namespace

Kernel prepare_patch_conv(const Signature& signature, ThreadPool& pool) {
  const Conv conv(signature, signature.inputs[0], signature.outputs[0]);
  const Gemm gemm({conv.window.groups, conv.output_pixels(), conv.outputs, conv.patches.columns()},
                  row_access(conv.patches), pool, matrix_loops(signature.attrs().dtype));
  const bool biased = signature.inputs.size() > 2;
  return {[=](Buffers buffers, std::byte* scratch) {
            gemm.run(Forward(conv, buffers, biased), scratch);
          },
          gemm.scratch_bytes()};
}

Kernel prepare_patch_weight_grad(const Signature& signature, ThreadPool& pool) {
  const Conv conv(signature, signature.inputs[0], signature.inputs[1]);
  const bool pointwise = is_pointwise(conv.patches);
  const MatrixLoops& loops = matrix_loops(signature.attrs().dtype);
  const Gemm gemm(
      {conv.window.groups, conv.patches.columns(), conv.outputs, conv.output_pixels()},
      pointwise ? access_for({nullptr, 1, conv.patches.pixel_stride}, conv.output_pixels(), loops)
                : LeftAccess::kGatherColumns,
      pool, loops);
  return {
      [=](Buffers buffers, std::byte* scratch) { gemm.run(WeightGrad(conv, buffers), scratch); },
      gemm.scratch_bytes()};
}

Kernel prepare_patch_input_grad(const Signature& signature, ThreadPool& pool) {
  const Conv conv(signature, signature.outputs[0], signature.inputs[0]);
  // The weights are packed a tap at a time.
  const MatrixLoops& loops = matrix_loops(signature.attrs().dtype, conv.outputs % 2 == 0);
  std::vector<std::pair<Stencil, Gemm>> phases;
  int64_t scratch_bytes = 0;
  for (const Stencil& phase : Stencil::transposed(conv.window, conv.outputs)) {
    const int64_t pixels = conv.images * WindowSizes::volume(phase.patches.grid);
    phases.emplace_back(phase,
                        Gemm({conv.window.groups, pixels, conv.inputs, phase.patches.columns()},
                             row_access(phase.patches), pool, loops));
    scratch_bytes = std::max(scratch_bytes, phases.back().second.scratch_bytes());
  }
  return {[conv, phases = std::move(phases)](Buffers buffers, std::byte* scratch) {
            for (const auto& [phase, gemm] : phases)
              gemm.run(InputGrad(conv, phase, gemm.loops(), buffers), scratch);
          },
          scratch_bytes};
}

}  // namespace onnxtrain::cpu
