#include "base/error.h"
#include "onnx/node.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/movement.h"

// ONNX's sequences, which are plain lists while tracing.
namespace onnxtrain {
namespace {

using namespace ops;

// A position from 0 to `last`. A negative one counts from the end, and the default is the last.
int64_t position_in(const OnnxNode& node, int index, int64_t last) {
  const int64_t length = std::ssize(node.sequence(0));
  const int64_t given =
      node.has_input(index) ? require_sizes(reshape(node.input(index), {}))[0].pin() : last;
  const int64_t position = given < 0 ? given + length : given;
  if (position < 0 || position > last)
    fail("position {} is outside a sequence of {}", given, length);
  return position;
}

Results lower_insert(const OnnxNode& node) {
  Values items = node.sequence(0);
  items.insert(items.begin() + position_in(node, 2, std::ssize(items)), node.input(1));
  return {Traced::sequence_of(std::move(items))};
}

Results lower_erase(const OnnxNode& node) {
  Values items = node.sequence(0);
  items.erase(items.begin() + position_in(node, 1, std::ssize(items) - 1));
  return {Traced::sequence_of(std::move(items))};
}

Results lower_at(const OnnxNode& node) {
  return {node.sequence(0)[position_in(node, 1, std::ssize(node.sequence(0)) - 1)]};
}

Results lower_concat(const OnnxNode& node) {
  if (node.sequence(0).empty()) fail("the sequence is empty");
  return {(node.flag("new_axis") ? stack : concat)(node.sequence(0), node.integer("axis"))};
}

Results lower_split(const OnnxNode& node) {
  const Value x = node.input(0);
  const int64_t axis = checked_axis(node.integer("axis", 0), x.rank());
  if (!node.has_input(1) && !node.flag("keepdims", true))
    return {Traced::sequence_of(unstack(x, axis))};
  Dims lengths = node.has_input(1) ? node.sizes_input(1) : Dims{1};
  if (!node.has_input(1) || node.input(1).rank() == 0) {
    const Dim each = lengths[0];
    if (holds_less(each, 1)) fail("the parts must not be empty");
    lengths.assign(ceil_div(x.dim(axis), each).pin(), each);
    if (!lengths.empty()) lengths.back() = x.dim(axis) - each * (std::ssize(lengths) - 1);
  }
  return {Traced::sequence_of(split(x, axis, lengths))};
}

Results lower_map(const OnnxNode& node) {
  std::vector<Values> outputs(node.output_count());
  for (size_t item = 0; item < node.sequence(0).size(); ++item) {
    Results arguments;
    for (int i = 0; i < node.input_count(); ++i) {
      if (node.traced(i).sequence && node.sequence(i).size() != node.sequence(0).size())
        fail("its sequences differ in length");
      arguments.emplace_back(node.traced(i).sequence ? node.sequence(i)[item] : node.input(i));
    }
    const OnnxNode results = node.with_inputs(node.call("body", arguments));
    for (int i = 0; i < node.output_count(); ++i) outputs[i].push_back(results.input(i));
  }
  Results sequences;
  for (Values& items : outputs) sequences.push_back(Traced::sequence_of(std::move(items)));
  return sequences;
}

const bool kAdded = add_lowerings({
    {"ConcatFromSequence", lower_concat},
    {"SequenceAt", lower_at},
    {"SequenceConstruct",
     [](const OnnxNode& node) -> Results { return {Traced::sequence_of(node.inputs())}; }},
    {"SequenceEmpty", [](const OnnxNode&) -> Results { return {Traced::sequence_of({})}; }},
    {"SequenceErase", lower_erase},
    {"SequenceInsert", lower_insert},
    {"SequenceLength",
     [](const OnnxNode& node) -> Results {
       return {sizes(node.graph(), {std::ssize(node.sequence(0))}, {})};
     }},
    {"SequenceMap", lower_map},
    {"SplitToSequence", lower_split},
});

}  // namespace
}  // namespace onnxtrain
