#include "cpu/depthwise.h"

#include "cpu/tap_sweep.h"

namespace onnxtrain::cpu {
namespace {

class ChannelSweep : public Stage {
 public:
  Range reach(Range pixels) const override { return sweep_.reach(pixels); }

 protected:
  ChannelSweep(const Signature& signature, const Layout& result, bool transposed)
      : sweep_(sweep_for(signature, transposed)) {
    sizes_ = {.pixels = element_count(std::span(result.shape).first(result.rank() - 1)),
              .work = result.shape[0] * sweep_.work(),
              .own_bytes = sweep_.scratch_bytes()};
  }

  TapSweep sweep_;
  const TapLoops* loops_ = &tap_loops();

 private:
  static TapSweep sweep_for(const Signature& signature, bool transposed) {
    ops::WindowSizes window(signature);
    window.groups = signature.inputs[0].shape.back();
    return {Stencil::of(window, 1, transposed), {window.groups, window.groups}};
  }
};

class Depthwise final : public ChannelSweep {
 public:
  Depthwise(const Signature& signature, bool transposed)
      : ChannelSweep(signature, signature.outputs[0], transposed),
        inputs_(signature.inputs.size()) {}

  void run(const Context& context, Range pixels) const override {
    const Buffers buffers = context.buffers;
    const float* weights = inputs_ > 1 ? buffers.in<float>(1) : nullptr;
    const float* bias = inputs_ > 2 ? buffers.in<float>(2) : nullptr;
    sweep_.for_each_run(pixels, context.own, [&](TapRun run, int64_t x, int64_t y) {
      run.ahead = context.ahead;
      loops_->depthwise(run, buffers.in<float>(0) + x, weights, bias, buffers.out<float>() + y);
    });
  }

 private:
  size_t inputs_;
};

// Each task sums the gradient for its own pixels.
class DepthwiseWeightGrad final : public ChannelSweep {
 public:
  explicit DepthwiseWeightGrad(const Signature& signature)
      : ChannelSweep(signature, signature.inputs[1], /*transposed=*/false),
        size_(signature.outputs[0].size()) {
    sizes_.own_bytes += float_bytes(padded_floats(size_));
  }

  void begin_task(const Context& context) const override {
    std::fill_n(context.own_floats(), size_, 0.0F);
  }

  void run(const Context& context, Range pixels) const override {
    const Buffers buffers = context.buffers;
    sweep_.for_each_run(pixels, context.own + float_bytes(padded_floats(size_)),
                        [&](TapRun run, int64_t x, int64_t y) {
                          run.ahead = context.ahead;
                          loops_->depthwise_weight_grad(run, buffers.in<float>(0) + x,
                                                        buffers.in<float>(1) + y,
                                                        context.own_floats());
                        });
  }

  void finish(const Context& context, int64_t tasks) const override {
    std::copy_n(add_up(context, tasks, 0, size_), size_, context.buffers.out<float>());
  }

 private:
  int64_t size_;
};

}  // namespace

StagePointer depthwise_stage(const Signature& signature, bool transposed) {
  return std::make_shared<Depthwise>(signature, transposed);
}

StagePointer depthwise_weight_grad_stage(const Signature& signature) {
  return std::make_shared<DepthwiseWeightGrad>(signature);
}

}  // namespace onnxtrain::cpu
