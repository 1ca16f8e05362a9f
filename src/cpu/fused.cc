#include "ops/fused.h"

#include <cstring>

#include "base/random.h"
#include "cpu/accumulate.h"
#include "cpu/kernels.h"
#include "cpu/tasks.h"
#include "ops/elementwise.h"
#include "ops/random.h"
#include "ops/reduce.h"

// Runs a fused group op by op over blocks that fit in the L1 cache, so that it needs no compiler
// and each array still crosses the memory bus once.
namespace onnxtrain::cpu {
namespace {

// A group's members have at most three inputs each.
constexpr int kMostValues = 256;

// The bytes of L1 that the values of one block may take.
constexpr int64_t kBlockBudget = 24 << 10;

ElementLoop loop_for(const Node& node) {
  const DType operands = node.inputs.back().dtype();
  const ElementLoops& loops = element_loops();
  if (node.op == &ops::kCast && operands == DType::kBool && node.attrs.dtype == DType::kFloat32) {
    return loops.float_from_bool;
  }
  const ElementLoop vector_loop = operands == DType::kFloat32 ? loops.find(*node.op) : nullptr;
  return vector_loop != nullptr ? vector_loop : node.op->element_loop(node);
}

// The id of the last node that reads each value.
std::vector<int> last_readers(const Graph& body) {
  std::vector<int> readers(body.value_count(), -1);
  for (const Node& node : body.nodes()) {
    for (const Value input : node.inputs) readers[input.id()] = node.id;
  }
  return readers;
}

// The shape as rows, cut into blocks. A block is either several whole rows or part of one, so an
// input that repeats with each row is either the same for every block or contiguous within it.
struct Blocks {
  int64_t total = 0;
  int64_t row = 1;
  int64_t size = 1;
  int64_t per_row = 0;  // Zero if blocks are whole rows.

  Blocks() = default;
  Blocks(int64_t elements, int64_t row_length, int64_t most)
      : total(elements), row(std::max<int64_t>(row_length, 1)) {
    if (row > most / 2) {
      size = padded_floats(ceil_div(row, ceil_div(row, most)));
      per_row = ceil_div(row, size);
    } else {
      size = std::max(std::min(most, total) / row, int64_t{1}) * row;
    }
  }

  int64_t count() const { return per_row > 0 ? total / row * per_row : ceil_div(total, size); }

  Range operator[](int64_t block) const {
    if (per_row == 0) return {block * size, std::min(total, (block + 1) * size)};
    const int64_t start = block / per_row * row;
    const int64_t column = block % per_row * size;
    return {start + column, start + std::min(row, column + size)};
  }
};

class FusedKernel {
 public:
  FusedKernel(const Signature& signature, ThreadPool& pool)
      : values_(signature.attrs().body->value_count()), tasks_(pool, 0, 0) {
    const Graph& body = *signature.attrs().body;
    const Shape dense = dense_strides(signature.dims);
    for (size_t i = 0; i < signature.inputs.size(); ++i) {
      const Layout& layout = signature.inputs[i];
      inputs_.push_back({body.inputs()[i].id(), static_cast<int64_t>(size_of(layout.dtype)),
                         StridedWalk(signature.dims, layout.strides_over(signature.dims), dense)});
    }
    choose_blocks(signature);
    for (Input& input : inputs_) choose_access(input);
    add_instructions(signature);
    const int64_t work = blocks_.total * std::ssize(body.nodes());
    const bool long_sums = !sums_.empty() && blocks_.per_row > 0;
    tasks_ = Tasks(pool, blocks_.count(), work, long_sums ? 1 : 4);
  }

  int64_t scratch_bytes() const { return tasks_.count() * task_bytes_; }

  void operator()(Buffers buffers, std::byte* scratch) const {
    tasks_.run([&](Range blocks, int64_t task) {
      run_task(buffers, blocks, scratch + task * task_bytes_);
    });
    for (const Sum& sum : sums_) {
      float* total = buffers.out<float>(sum.output);
      std::memcpy(total, scratch + sum.totals, float_bytes(blocks_.row));
      for (int64_t task = 1; task < tasks_.count(); ++task) {
        add_(total, reinterpret_cast<float*>(scratch + task * task_bytes_ + sum.totals),
             blocks_.row);
      }
    }
  }

 private:
  enum class Access : uint8_t {
    kDense,       // Read in place.
    kContiguous,  // Read in place, from an offset found for each block.
    kRepeating,   // The same for every block, so gathered once.
    kGathered,
  };
  struct Input {
    int value;
    int64_t width;
    StridedWalk walk;
    Access access = Access::kGathered;
  };
  struct Output {
    int value, index;
    int64_t width;
  };
  struct Sum {
    int output;
    int64_t totals;  // An offset in the task's scratch.
  };
  struct Draw {
    int key;  // Which input.
    int64_t stream;
    StridedWalk positions;
  };
  struct Instruction {
    ElementLoop loop = nullptr;  // Null for a draw or a sum.
    std::array<int, 3> operands{};
    int result = 0;
    int draw = -1;
  };
  using Pointers = std::array<std::byte*, kMostValues>;

  void choose_blocks(const Signature& signature) {
    const Graph& body = *signature.attrs().body;
    const int64_t total = element_count(signature.dims);
    int64_t row = total;
    for (const Input& input : inputs_) {
      if (input.walk.inner().from_stride == 1) row = std::min(row, input.walk.inner().size);
    }
    for (size_t i = 0; i < body.outputs.size(); ++i) {
      if (body.outputs[i].is(ops::kReduceSum)) row = signature.outputs[i].size();
    }
    const int64_t arrays = std::ssize(inputs_) + std::ssize(body.outputs) + 2;
    blocks_ = Blocks(total, row,
                     std::clamp<int64_t>(kBlockBudget / float_bytes(arrays) / 64 * 64, 256, 1024));
  }

  void choose_access(Input& input) {
    const std::vector<StridedWalk::Axis>& axes = input.walk.axes();
    const int64_t period = axes[0].from_stride == 0
                               ? blocks_.total / std::max<int64_t>(axes[0].size, 1)
                               : blocks_.total;
    const bool contiguous = input.walk.inner().from_stride == 1;
    if (contiguous && axes.size() == 1) {
      input.access = Access::kDense;
    } else if (contiguous && blocks_.per_row > 0 && input.walk.inner().size % blocks_.row == 0) {
      input.access = Access::kContiguous;
    } else {
      const bool repeats = period <= 1 || (blocks_.per_row == 0 && blocks_.size % period == 0);
      input.access = repeats ? Access::kRepeating : Access::kGathered;
      values_[input.value] = reserve(blocks_.size * input.width);
    }
  }

  int64_t reserve(int64_t bytes) {
    return std::exchange(task_bytes_, task_bytes_ + round_up(bytes, kAlignment));
  }

  void add_instructions(const Signature& signature) {
    const Graph& body = *signature.attrs().body;
    std::vector<int> last_reader = last_readers(body);
    std::array<std::vector<int64_t>, sizeof(double) + 1> spare_by_width;
    const auto output_index = [&](Value value) {
      const auto found = std::ranges::find(body.outputs, value);
      return found == body.outputs.end() ? -1 : static_cast<int>(found - body.outputs.begin());
    };
    for (const Node& node : body.nodes()) {
      if (node.op == &kInput) continue;
      Instruction& instruction =
          instructions_.emplace_back(Instruction{.result = node.first_value});
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        const Value input = node.inputs[i];
        instruction.operands[i] = input.id();
        if (last_reader[input.id()] != node.id || input.is(kInput) || output_index(input) >= 0)
          continue;
        spare_by_width[size_of(input.dtype())].push_back(values_[input.id()]);
        last_reader[input.id()] = -1;
      }
      const auto width = static_cast<int64_t>(size_of(node.types[0].dtype));
      std::vector<int64_t>& spare = spare_by_width[width];
      int64_t& place = values_[node.first_value];
      if (const int output = output_index(node.output()); node.op == &ops::kReduceSum) {
        place = reserve(float_bytes(sum_length()));
        sums_.push_back({output, place});
        continue;
      } else if (output >= 0) {
        outputs_.push_back({node.first_value, output, width});
      } else if (spare.empty()) {
        place = reserve(blocks_.size * width);
      } else {
        place = spare.back();
        spare.pop_back();
      }
      set_operation(instruction, node, *signature.binding);
    }
  }

  void set_operation(Instruction& instruction, const Node& node, const Binding& binding) {
    if (node.op != &ops::kUniform) {
      instruction.loop = loop_for(node);
      return;
    }
    instruction.draw = static_cast<int>(draws_.size());
    draws_.push_back({static_cast<int>(node.inputs[0].node().attrs.ints[0]), node.attrs.ints[0],
                      ops::random_positions(dense_signature(node, binding))});
  }

  int64_t sum_length() const { return blocks_.per_row > 0 ? blocks_.row : blocks_.size; }

  void run_task(Buffers buffers, Range blocks, std::byte* scratch) const {
    Pointers pointers;  // NOLINT(*-member-init): one is set for each value.
    for (size_t value = 0; value < values_.size(); ++value)
      pointers[value] = scratch + values_[value];
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const Input& input = inputs_[i];
      if (input.access != Access::kRepeating) continue;
      input.walk.copy(buffers.in(i), pointers[input.value], input.width, 0,
                      std::min(blocks_.size, blocks_.total));
    }
    for (const Sum& sum : sums_) std::memset(scratch + sum.totals, 0, float_bytes(sum_length()));
    for (int64_t block = blocks.begin; block < blocks.end; ++block)
      run_block(buffers, blocks_[block], pointers);
    for (const Sum& sum : sums_) fold_rows(reinterpret_cast<float*>(scratch + sum.totals));
  }

  void run_block(Buffers buffers, Range block, Pointers& pointers) const {
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const Input& input = inputs_[i];
      auto* data = static_cast<std::byte*>(buffers.inputs[i]);
      if (input.access == Access::kDense) {
        pointers[input.value] = data + block.begin * input.width;
      } else if (input.access == Access::kContiguous) {
        pointers[input.value] = data + input.walk.from_offset(block.begin) * input.width;
      } else if (input.access == Access::kGathered) {
        input.walk.copy(data, pointers[input.value] - block.begin * input.width, input.width,
                        block.begin, block.end);
      }
    }
    for (const Output& output : outputs_)
      pointers[output.value] = buffers.out(output.index) + block.begin * output.width;
    for (const Instruction& instruction : instructions_) {
      const std::array<const void*, 3> operands{pointers[instruction.operands[0]],
                                                pointers[instruction.operands[1]],
                                                pointers[instruction.operands[2]]};
      auto* result = reinterpret_cast<float*>(pointers[instruction.result]);
      if (instruction.loop != nullptr) {
        instruction.loop(operands.data(), result, block.size());
      } else if (instruction.draw >= 0) {
        draw(draws_[instruction.draw], buffers, block, result);
      } else {
        add_(result + block.begin % blocks_.row, static_cast<const float*>(operands[0]),
             block.size());
      }
    }
  }

  void draw(const Draw& draw, Buffers buffers, Range block, float* result) const {
    const uint64_t key = derive_key(*buffers.in<uint64_t>(draw.key), draw.stream);
    draw.positions.for_each_run(block.begin, block.end,
                                [&](int64_t position, int64_t to, int64_t count) {
                                  loops_->uniform(key, position, draw.positions.inner().from_stride,
                                                  result + to - block.begin, count);
                                });
  }

  // Adds the rows of a block's running totals into the first, by halves.
  void fold_rows(float* totals) const {
    for (int64_t rows = sum_length() / blocks_.row; rows > 1; rows -= rows / 2) {
      add_(totals, totals + (rows - rows / 2) * blocks_.row, rows / 2 * blocks_.row);
    }
  }

  std::vector<int64_t> values_;  // Each value's offset in a task's scratch, where it has one.
  std::vector<Input> inputs_;
  std::vector<Output> outputs_;
  std::vector<Sum> sums_;
  std::vector<Draw> draws_;
  std::vector<Instruction> instructions_;
  Blocks blocks_;
  int64_t task_bytes_ = 0;
  const ElementLoops* loops_ = &element_loops();
  Accumulate add_{ops::kAdd};
  Tasks tasks_;
};

Kernel prepare(const Signature& signature, ThreadPool& pool) {
  FusedKernel kernel(signature, pool);
  const int64_t scratch_bytes = kernel.scratch_bytes();
  return {std::move(kernel), scratch_bytes};
}

// A block of an output is written when its op runs, so the input must not be read after that.
bool may_overwrite(const Node& node, int output, int input) {
  const Graph& body = *node.attrs.body;
  const Value written = body.outputs[output];
  return written.node().op->element_loop != nullptr &&
         last_readers(body)[body.inputs()[input].id()] <= written.node().id;
}

const bool kAdded =
    add_kernels({{ONNXTRAIN_FOR_OP(kFused), prepare, true, kAllInputs, may_overwrite}});

}  // namespace
}  // namespace onnxtrain::cpu
