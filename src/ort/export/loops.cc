#include "ort/export/loops.h"

#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/recurrent.h"
#include "ops/scan.h"
#include "ort/export/value_writer.h"

namespace onnxtrain {
namespace {

using namespace ops;

// It exists only to be written, so it is not in the table of ops.
// A state, sequences, and other values -> the last state, and sequences. The body does the same for
// one row of each sequence. ints: how many sequences it takes, and whether it goes backwards
const Op kLoop{.name = "loop"};

struct Loop {
  Value state;
  Values sequences;
  Values others{};
  bool backwards = false;

  Values run(const std::function<Values(const Values& inputs)>& step) const {
    const auto body = std::make_shared<Graph>(state.graph().axes());
    Values inputs{state};
    body->add_input("", state.type());
    for (const Value sequence : sequences) {
      const Dims& shape = inputs.emplace_back(sequence).shape();
      body->add_input("", {sequence.dtype(), Dims(shape.begin() + 1, shape.end())});
    }
    for (const Value other : others) body->add_input("", inputs.emplace_back(other).type());
    body->outputs = step(body->inputs());

    Types types;
    for (const Value output : body->outputs) {
      Dims& shape = types.emplace_back(output.type()).shape;
      if (types.size() > 1) shape.insert(shape.begin(), sequences[0].dim(0));
    }
    const Attrs attrs{.ints = {std::ssize(sequences), int64_t{backwards}}, .body = body};
    return state.graph().append(kLoop, inputs, attrs, types).outputs();
  }
};

Value one_step(Value row) { return unsqueeze(row, 0); }

Value row_of(Value sequence, Dim index) { return squeeze(slice_axis(sequence, 0, index, 1), {0}); }

// Each step is the op's own decomposition for a sequence of one.
Values recurrence(const Node& node) {
  const Values& in = node.inputs;
  const Values results = Loop{in[4], {in[0], in[2]}, {in[1], in[3]}}.run([&](const Values& step) {
    const Values made = node.op->decompose(
        {one_step(step[1]), step[3], one_step(step[2]), step[4], step[0]}, node.attrs);
    return Values{row_of(made[0], 1), row_of(made[0], 1), row_of(made[1], 0)};
  });
  return {concat({one_step(in[4]), results[1]}, 0), results[2]};
}

Values recurrence_grad(const Node& node) {
  const Values& in = node.inputs;
  const Dim steps = in[2].dim(0);
  const auto from = [&](Value states, int64_t first) {
    return slice_axis(states, 0, first, steps);
  };
  const Values sequences{from(in[0], 0), in[2], from(in[3], 0), from(in[3], 1), in[4]};
  return Loop{row_of(in[0], steps), sequences, {in[1]}, true}.run([&](const Values& step) {
    Values made = node.op->decompose({stack({step[1], step[0]}, 0), step[6], one_step(step[2]),
                                      stack({step[3], step[4]}, 0), one_step(step[5])},
                                     node.attrs);
    for (size_t i = 1; i < made.size(); ++i) made[i] = row_of(made[i], 0);
    return made;
  });
}

Values scan_with_factors(const Node& node) {
  const int64_t axis = node.attrs.ints[0];
  const Values sequences{move_axis(node.inputs[0], axis, 0), move_axis(node.inputs[1], axis, 0)};
  const Loop loop{full_like(row_of(sequences[0], 0), 0), sequences, {}, node.attrs.ints[1] != 0};
  const Values results =
      loop.run([](const Values& step) { return Values(2, step[2] * step[0] + step[1]); });
  return {move_axis(results[1], 0, axis)};
}

Names write_loop(NodeWriter& out, const Node& node, const Names& inputs) {
  const Graph& graph = *node.attrs.body;
  const int64_t sequences = node.attrs.ints[0];
  ValueWriter values(out);
  NodeWriter::Body body;
  for (int64_t i = 0; i < std::ssize(inputs); ++i) {
    const Value input = graph.inputs()[i];
    if (i <= sequences) body.inputs.push_back({out.fresh("row"), input.dtype()});
    values.set_name(input, i <= sequences ? body.inputs.back().name : inputs[i]);
  }
  Names outputs;
  for (const Value output : graph.outputs) {
    body.outputs.push_back({out.add("Identity", {values.name_of(output)}), output.dtype()});
    outputs.push_back(out.fresh("Scan"));
  }
  out.add_as(outputs, "Scan", Names(inputs.begin(), inputs.begin() + 1 + sequences),
             {{"num_scan_inputs", sequences},
              {"scan_input_directions", Shape(sequences, node.attrs.ints[1])},
              {"scan_output_directions", Shape(outputs.size() - 1, node.attrs.ints[1])}});
  out.enclose(body);
  return outputs;
}

}  // namespace

std::optional<Values> expand_to_loop(const Node& node) {
  if (node.op == &kRecurrence) return recurrence(node);
  if (node.op == &kRecurrenceGrad) return recurrence_grad(node);
  if (node.op == &kLinearScan && node.inputs.size() > 1) return scan_with_factors(node);
  return std::nullopt;
}

ExportRules loop_rules() { return {{&kLoop, write_loop}}; }

}  // namespace onnxtrain
