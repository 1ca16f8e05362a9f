#include "cpu/fused_program.h"

#include "base/random.h"
#include "ops/elementwise.h"
#include "ops/reduce.h"

namespace onnxtrain::cpu {
namespace {

void float_from_bfloat16(const void* const* inputs, void* output, int64_t count) {
  half_loops(DType::kBFloat16).widen(inputs[0], static_cast<float*>(output), count);
}

}  // namespace

std::vector<int> last_readers(const Graph& body) {
  std::vector<int> readers(body.value_count(), -1);
  for (const Node& node : body.nodes()) {
    for (const Value input : node.inputs) readers[input.id()] = node.id;
  }
  return readers;
}

class FusedProgram::Compiler {
 public:
  Compiler(FusedProgram& program, const Signature& signature, std::vector<bool> is_scalar)
      : program_(program),
        body_(*signature.attrs().body),
        binding_(*signature.binding),
        is_scalar_(std::move(is_scalar)),
        last_reader_(last_readers(body_)) {}

  void run() {
    for (const Node& node : body_.nodes()) {
      if (node.op == &kInput) continue;
      if (is_chained(node)) {
        add_to_chain(node);
      } else {
        add_loop(node);
      }
      for (const Value input : node.inputs) release_if_dead(input, node);
    }
  }

 private:
  using enum ChainStep::Move;
  using enum ChainStep::Form;

  bool is_output(Value value) const { return std::ranges::count(body_.outputs, value) > 0; }

  bool is_chained(const Node& node) const {
    return node.op == &ops::kReduceSum ||
           (node.types[0].dtype == DType::kFloat32 && program_.chain_->action_for(*node.op));
  }

  void add_step(int action, Value array) {
    if (!held_) program_.instructions_.push_back({.first_step = program_.steps_.size()});
    program_.steps_.push_back({static_cast<uint8_t>(action), static_cast<uint8_t>(array.id())});
    ++program_.instructions_.back().step_count;
  }

  void give_slot(Value value) {
    if (is_output(value)) return;
    program_.slots_[value.id()] =
        spare_slots_.empty() ? program_.slot_count_++ : spare_slots_.back();
    if (!spare_slots_.empty()) spare_slots_.pop_back();
  }

  void release_if_dead(Value value, const Node& reader) {
    if (last_reader_[value.id()] != reader.id || program_.slots_[value.id()] < 0) return;
    spare_slots_.push_back(program_.slots_[value.id()]);
    last_reader_[value.id()] = -1;
  }

  // Stores the running value, unless only `next` needs it and takes it from the registers.
  void save_held(const Node& next) {
    if (!held_ || held_is_stored_) return;
    if (is_chained(next) && last_reader_[held_.id()] == next.id &&
        std::ranges::count(next.inputs, held_) == 1) {
      return;
    }
    give_slot(held_);
    add_step(kStore, held_);
    held_is_stored_ = true;
  }

  void add_to_chain(const Node& node) {
    save_held(node);
    const Value first = node.inputs.front();
    const Value last = node.inputs.back();
    if (held_ != first && held_ != last) {
      const Value loaded = is_scalar_[first.id()] ? last : first;
      add_step(is_scalar_[loaded.id()] ? kLoadScalar : kLoad, loaded);
      held_ = loaded;
      held_is_stored_ = true;
    }
    if (node.op == &ops::kReduceSum) return add_step(kAddTo, node.output());

    const Value other = held_ == first ? last : first;
    const int form = node.inputs.size() == 1
                         ? 0
                         : (held_ == first ? kRight : kLeft) + int{is_scalar_[other.id()]};
    add_step(program_.chain_->action_for(*node.op).value_or(0) + form, other);
    held_ = node.output();
    held_is_stored_ = is_output(held_);
    if (held_is_stored_) add_step(kStore, held_);
  }

  ElementLoop loop_for(const Node& node) const {
    const DType operands = node.inputs.back().dtype();
    const ElementLoops& loops = *program_.loops_;
    if (node.op == &ops::kCast && node.attrs.dtype == DType::kFloat32) {
      if (operands == DType::kBool) return loops.float_from_bool;
      if (operands == DType::kBFloat16) return float_from_bfloat16;
    }
    if (node.op == &ops::kCast && operands == DType::kFloat32 && node.attrs.dtype == DType::kInt64)
      return loops.int64_from_float;
    const ElementLoop vector_loop = operands == DType::kFloat32 ? loops.find(*node.op) : nullptr;
    return vector_loop != nullptr ? vector_loop : node.op->element_loop(node);
  }

  void add_loop(const Node& node) {
    save_held(node);
    held_ = {};
    give_slot(node.output());
    Instruction instruction{.result = node.first_value};
    std::ranges::transform(node.inputs, instruction.operands.begin(), &Value::id);
    if (node.op == &ops::kUniform) {
      instruction.draw = static_cast<int>(program_.draws_.size());
      program_.draws_.push_back(
          {node.attrs.ints[0], ops::RandomPositions(dense_signature(node, binding_))});
      if (node.inputs.size() > 1) program_.is_table_[node.inputs[1].id()] = true;
    } else {
      instruction.loop = loop_for(node);
      for (const Value input : node.inputs) program_.needs_block_[input.id()] = true;
    }
    program_.instructions_.push_back(instruction);
  }

  FusedProgram& program_;
  const Graph& body_;
  const Binding& binding_;
  std::vector<bool> is_scalar_;
  std::vector<int> last_reader_;
  std::vector<int> spare_slots_;
  Value held_;  // What the open chain has in its registers. Absent if no chain is open.
  bool held_is_stored_ = false;
};

FusedProgram::FusedProgram(const Signature& signature, std::vector<bool> is_scalar)
    : slots_(is_scalar.size(), -1), needs_block_(is_scalar.size()), is_table_(is_scalar.size()) {
  Compiler(*this, signature, std::move(is_scalar)).run();
}

void FusedProgram::run(const Blocks& blocks, int64_t position, int64_t count,
                       Lookahead* ahead) const {
  for (const Instruction& instruction : instructions_) {
    if (instruction.loop != nullptr) {
      const auto [a, b, c] = instruction.operands;
      const std::array<const void*, 3> operands{blocks[a], blocks[b], blocks[c]};
      instruction.loop(operands.data(), blocks[instruction.result], count);
    } else if (instruction.draw >= 0) {
      draw(instruction, blocks, position, count);
    } else {
      chain_->run({&steps_[instruction.first_step], instruction.step_count}, blocks.data(), count,
                  ahead);
    }
  }
}

void FusedProgram::draw(const Instruction& instruction, const Blocks& blocks, int64_t position,
                        int64_t count) const {
  const Draw& draw = draws_[instruction.draw];
  const uint64_t key =
      derive_key(*reinterpret_cast<const uint64_t*>(blocks[instruction.operands[0]]), draw.stream);
  auto* result = reinterpret_cast<float*>(blocks[instruction.result]);
  draw.positions.for_each_run(
      position, position + count, reinterpret_cast<const int64_t*>(blocks[instruction.operands[1]]),
      [&](int64_t from, int64_t to, int64_t run) {
        loops_->uniform(key, from, draw.positions.step(), result + to - position, run);
      });
}

}  // namespace onnxtrain::cpu
