#include "ops/fused.h"

#include <cstring>
#include <numeric>

#include "cpu/fused_program.h"
#include "cpu/kernels.h"
#include "cpu/stage.h"
#include "ops/elementwise.h"
#include "ops/reduce.h"

// Runs a fused group over blocks that fit in the L1 cache, so that it needs no compiler and each
// array still crosses the memory bus once.
namespace onnxtrain::cpu {
namespace {

constexpr int64_t kLongestBlock = 1024;

// Rows longer than this are blocks of their own. Shorter ones run together.
constexpr int64_t kShortRow = 256;

std::vector<bool> scalar_inputs(const Signature& signature) {
  const Graph& body = *signature.attrs().body;
  std::vector<bool> is_scalar(body.value_count());
  for (size_t i = 0; i < signature.inputs.size(); ++i)
    is_scalar[body.inputs()[i].id()] =
        signature.inputs[i].size() == 1 && signature.inputs[i].dtype == body.inputs()[i].dtype();
  return is_scalar;
}

class FusedStage final : public Stage {
 public:
  // `pixel` counts the elements that are never split.
  FusedStage(const Signature& signature, int64_t pixel)
      : program_(signature, scalar_inputs(signature)),
        total_(element_count(signature.dims)),
        pixel_(std::max<int64_t>(pixel, 1)) {
    const Graph& body = *signature.attrs().body;
    const std::vector<bool> is_scalar = scalar_inputs(signature);
    const Shape dense = dense_strides(signature.dims);
    for (size_t i = 0; i < signature.inputs.size(); ++i) {
      const Layout& layout = signature.inputs[i];
      Array input{body.inputs()[i].id(), static_cast<int>(i), width_of(layout.dtype)};
      if ((is_scalar[input.value] && !program_.needs_block(input.value)) ||
          program_.is_table(input.value)) {
        scalars_.push_back(input);
      } else {
        inputs_.push_back(
            {input, StridedWalk(signature.dims, layout.strides_over(signature.dims), dense)});
      }
    }
    choose_blocks(signature);
    for (Input& input : inputs_) choose_access(input);
    place_results(signature);
    place_conversions(signature);
    sizes_.pixels = ceil_div(total_, pixel_);
    sizes_.work = total_ * (std::ssize(body.nodes()) - std::ssize(scalars_));
    if (!sums_.empty() && row_ > kLongestBlock) sizes_.tasks_per_thread = 1;
  }

  void begin_task(const Context& context) const override {
    for (const Input& input : inputs_) {
      if (input.access != Access::kRepeating) continue;
      input.walk.copy(context.buffers.in(input.index), context.own + input.place, input.width, 0,
                      repeating_length());
    }
    for (const Array& sum : sums_)
      std::memset(context.own + sum.place, 0, float_bytes(periodic_length_));
  }

  void run(const Context& context, Range pixels) const override {
    run_range(context, {pixels.begin * pixel_, std::min(total_, pixels.end * pixel_)});
  }

  void end_task(const Context& context) const override {
    for (const Array& sum : sums_) fold_rows(reinterpret_cast<float*>(context.own + sum.place));
  }

  void finish(const Context& context, int64_t tasks) const override {
    for (const Array& sum : sums_)
      std::copy_n(add_up(context, tasks, sum.place, row_), row_,
                  context.buffers.out<float>(sum.index));
  }

 private:
  enum class Access : uint8_t {
    kDense,       // Read in place.
    kContiguous,  // Read in place, from an offset found for each block.
    kRepeating,   // Gathered once, a period and a block long. Each block starts at its phase.
    kGathered,
  };
  struct Array {
    int value;
    int index;  // Among the inputs or the outputs.
    int64_t width;
    int64_t place = 0;  // In the task's scratch, if it has one.
  };
  struct Input : Array {
    StridedWalk walk;
    Access access = Access::kGathered;
  };

  // A float32 value of the body that is held in 16 bits, and the place of its block of floats.
  struct Conversion {
    int value;
    int index;
    const HalfLoops* loops;
    int64_t place;
  };

  static int64_t width_of(DType dtype) { return static_cast<int64_t>(size_of(dtype)); }

  bool cuts_rows() const { return row_ > kShortRow; }

  void choose_blocks(const Signature& signature) {
    const Graph& body = *signature.attrs().body;
    row_ = total_;
    for (const Input& input : inputs_) {
      if (input.walk.inner().from_stride == 1) row_ = std::min(row_, input.walk.inner().size);
    }
    for (size_t i = 0; i < body.outputs.size(); ++i) {
      if (body.outputs[i].is(ops::kReduceSum)) row_ = signature.outputs[i].size();
    }
    row_ = std::max<int64_t>(row_, 1);
    // With a period of whole cache lines, every block is aligned.
    const int64_t aligned = std::lcm(row_, padded_floats(1));
    period_ = cuts_rows() || aligned > 2 * kShortRow ? row_ : aligned;
    block_ = std::min(total_, cuts_rows() ? kLongestBlock : kLongestBlock / 2);
    periodic_length_ =
        cuts_rows() ? row_ : round_up(std::clamp(total_, int64_t{1}, period_ + block_), row_);
  }

  void choose_access(Input& input) {
    const std::vector<StridedWalk::Axis>& axes = input.walk.axes();
    const int64_t period =
        axes[0].from_stride == 0 ? total_ / std::max<int64_t>(axes[0].size, 1) : total_;
    const bool contiguous = input.walk.inner().from_stride == 1;
    if ((contiguous && axes.size() == 1) || total_ == 1) {
      input.access = Access::kDense;
    } else if (contiguous && cuts_rows() && input.walk.inner().size % row_ == 0) {
      input.access = Access::kContiguous;
    } else {
      const bool repeats = period <= 1 || (!cuts_rows() && period_ % period == 0);
      input.access = repeats ? Access::kRepeating : Access::kGathered;
      input.place = reserve((repeats ? repeating_length() : block_) * input.width);
    }
  }

  // Where rows are cut, only a scalar repeats.
  int64_t repeating_length() const {
    return cuts_rows() ? block_ : std::min(periodic_length_, total_);
  }

  int64_t reserve(int64_t bytes) {
    return std::exchange(sizes_.own_bytes, sizes_.own_bytes + round_up(bytes, kAlignment));
  }

  void place_conversions(const Signature& signature) {
    const auto find = [&](const Values& values, const std::vector<Layout>& layouts) {
      std::vector<Conversion> found;
      for (int i = 0; i < std::ssize(values); ++i) {
        if (layouts[i].dtype != values[i].dtype())
          found.push_back(
              {values[i].id(), i, &half_loops(layouts[i].dtype), reserve(float_bytes(block_))});
      }
      return found;
    };
    widened_ = find(signature.attrs().body->inputs(), signature.inputs);
    narrowed_ = find(signature.attrs().body->outputs, signature.outputs);
  }

  void place_results(const Signature& signature) {
    const Graph& body = *signature.attrs().body;
    for (int i = 0; i < std::ssize(body.outputs); ++i) {
      const Value output = body.outputs[i];
      Array array{output.id(), i, width_of(output.dtype())};
      if (output.is(ops::kReduceSum)) array.place = reserve(float_bytes(periodic_length_));
      (output.is(ops::kReduceSum) ? sums_ : outputs_).push_back(array);
    }
    int64_t widest = 1;
    for (const Node& node : body.nodes()) {
      if (program_.slot_of(node.first_value) >= 0)
        widest = std::max(widest, width_of(node.types[0].dtype));
    }
    const int64_t slot_bytes = round_up(block_ * widest, kAlignment);
    const int64_t first = reserve(program_.slot_count() * slot_bytes);
    for (int value = 0; value < body.value_count(); ++value) {
      if (const int slot = program_.slot_of(value); slot >= 0)
        temporaries_.push_back({.value = value, .place = first + slot * slot_bytes});
    }
  }

  void run_range(const Context& context, Range range) const {
    const Buffers buffers = context.buffers;
    std::byte* own = context.own;
    FusedProgram::Blocks blocks;  // NOLINT(*-member-init): those that the program reads are set.
    blocks[0] = nullptr;          // Stands for the operands that an op does not have.
    for (const Array& scalar : scalars_)
      blocks[scalar.value] = static_cast<std::byte*>(buffers.inputs[scalar.index]);
    for (const Array& temporary : temporaries_) blocks[temporary.value] = own + temporary.place;
    for (int64_t position = range.begin, count = 0; position < range.end; position += count) {
      const int64_t phase = position % period_;
      count = std::min({block_, range.end - position, cuts_rows() ? row_ - phase : block_});
      for (const Input& input : inputs_)
        blocks[input.value] = block_of(input, buffers, {position, position + count}, phase, own);
      for (const Array& output : outputs_)
        blocks[output.value] = buffers.out(output.index) + position * output.width;
      for (const Array& sum : sums_) blocks[sum.value] = own + sum.place + float_bytes(phase);
      for (const Conversion& input : widened_) {
        const std::byte* stored = std::exchange(blocks[input.value], own + input.place);
        input.loops->widen(stored, reinterpret_cast<float*>(own + input.place), count);
      }
      for (const Conversion& output : narrowed_) blocks[output.value] = own + output.place;
      program_.run(blocks, position, count, context.ahead);
      for (const Conversion& output : narrowed_)
        output.loops->narrow(reinterpret_cast<float*>(own + output.place),
                             buffers.out<uint16_t>(output.index) + position, count);
    }
  }

  std::byte* block_of(const Input& input, Buffers buffers, Range block, int64_t phase,
                      std::byte* own) const {
    auto* data = static_cast<std::byte*>(buffers.inputs[input.index]);
    if (input.access == Access::kDense) return data + block.begin * input.width;
    if (input.access == Access::kRepeating)
      return own + input.place + (cuts_rows() ? 0 : phase * input.width);
    if (input.access == Access::kContiguous) {
      const std::vector<StridedWalk::Axis>& axes = input.walk.axes();
      const bool is_row = axes.size() == 2 && axes[0].from_stride == 0 && axes[1].size == row_;
      return data + (is_row ? phase : input.walk.from_offset(block.begin)) * input.width;
    }
    input.walk.copy(data, own + input.place - block.begin * input.width, input.width, block.begin,
                    block.end);
    return own + input.place;
  }

  // Adds the rows of the running totals into the first, by halves.
  void fold_rows(float* totals) const {
    for (int64_t rows = periodic_length_ / row_; rows > 1; rows -= rows / 2)
      add_(totals, totals + (rows - rows / 2) * row_, rows / 2 * row_);
  }

  FusedProgram program_;
  std::vector<Input> inputs_;
  std::vector<Array> scalars_, outputs_, sums_, temporaries_;
  std::vector<Conversion> widened_, narrowed_;
  int64_t total_, pixel_;
  int64_t row_ = 1;     // The length of the sums, or else of the shortest contiguous run.
  int64_t period_ = 1;  // A multiple of the row.
  int64_t block_ = 1;
  int64_t periodic_length_ = 1;
};

Kernel prepare(const Signature& signature, ThreadPool& pool) {
  return run_alone(std::make_shared<FusedStage>(signature, kShortRow), pool);
}

// Images have at least three axes, and channels last.
Streaming streaming(const Node& node) {
  const Dims& shape = node.attrs.dims;
  return shape.size() > 2 && shape.back().is_constant() && !shape.end()[-2].is(1)
             ? Streaming::kPixels
             : Streaming::kNone;
}

StagePointer make_stage(const Signature& signature) {
  return std::make_shared<FusedStage>(signature, signature.dims.back());
}

// A block of an output is written when its op runs, so the input must not be read after that.
bool may_overwrite(const Node& node, int output, int input) {
  const Graph& body = *node.attrs.body;
  const Value written = body.outputs[output];
  return written.node().op->element_loop != nullptr &&
         last_readers(body)[body.inputs()[input].id()] <= written.node().id;
}

bool writes_16_bits(const Node& node, int output) {
  return !node.attrs.body->outputs[output].is(ops::kReduceSum);
}

const bool kAdded =
    add_kernels({{ONNXTRAIN_FOR_OP(kFused), prepare, true, kAllInputs, may_overwrite, streaming,
                  make_stage, [](const Node&, int) { return true; }, writes_16_bits}});

}  // namespace
}  // namespace onnxtrain::cpu
