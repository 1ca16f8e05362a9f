#include "ort/export/value_writer.h"

#include "base/error.h"
#include "ir/constants.h"
#include "ops/movement.h"
#include "ops/random.h"
#include "ort/export/loops.h"

namespace onnxtrain {
namespace {

const ExportRules& export_rules() {
  static const ExportRules rules = [] {
    ExportRules all = arithmetic_rules();
    all.merge(custom_rules());
    all.merge(movement_rules());
    all.merge(window_rules());
    all.merge(loop_rules());
    return all;
  }();
  return rules;
}

}  // namespace

ValueWriter::ValueWriter(NamedTrace& trace, NodeWriter& out)
    : out_(out), conditions_(&trace.conditions) {
  for (const InputAxis& axis : trace.axes) out.measure(axis.declared, axis.input, axis.position);
  Values named;
  for (const auto& [name, traced] : trace.tensors) {
    const Value value = traced.tensor;
    if (!value || has_name(value) || known_sizes(value) || scalar_value(value)) continue;
    // A parameter is read under its own name, and not that of a copy.
    if (value.is(kInput) && value.node().attrs.label != name) continue;
    set_name(value, traced.narrow_type == 0 ? name : out.cast(name, value.dtype()));
    named.push_back(value);
  }
  for (const Value value : named) name_what_is_viewed(value);
}

// The trace is channels-last where the model is channels-first. Undoing that costs less than
// computing a layer again.
void ValueWriter::name_what_is_viewed(Value view) {
  while ((view.is(ops::kTranspose) || view.is(ops::kReshape)) && !has_name(view.operand(0))) {
    const Value viewed = view.operand(0);
    const std::string name = names_.at(view.id());
    set_name(viewed, view.is(ops::kReshape)
                         ? out_.reshape(name, viewed.shape())
                         : out_.transpose(name, inverse_order(view.node().attrs.ints)));
    view = viewed;
  }
}

std::string ValueWriter::name_of(Value value) {
  for (Values pending{value}; !pending.empty();) {
    const Value next = pending.back();
    try {
      const Values missing = has_name(next) ? Values() : advance(next);
      if (missing.empty()) pending.pop_back();
      pending.insert(pending.end(), missing.rbegin(), missing.rend());
    } catch (const Error& error) {
      if (!next.node().origin) throw;
      fail("{}: {}", *next.node().origin, error.what());
    }
  }
  return names_.at(value.id());
}

Values ValueWriter::advance(Value value) {
  const std::optional<Values>& expansion = expansion_of(value.node());
  Values missing = expansion ? Values{(*expansion)[value.index()]} : value.node().inputs;
  std::erase_if(missing, [this](Value needed) { return has_name(needed); });
  if (!missing.empty()) return missing;
  if (expansion) {
    set_name(value, names_.at((*expansion)[value.index()].id()));
  } else {
    write(value.node());
  }
  return {};
}

const std::optional<Values>& ValueWriter::expansion_of(const Node& node) {
  const auto [entry, is_new] = expansions_.try_emplace(node.id);
  if (!is_new) return entry->second;
  if (node.op == &ops::kUniform) {
    fail(
        "its gradient needs random numbers that no output of the main graph holds. Use a Dropout "
        "node there, or train with onnxtrain.Trainer");
  }
  node.graph->origin = node.origin;
  entry->second = expand_for_export(node);
  if (!entry->second && !export_rules().contains(node.op)) {
    if (node.op->decompose == nullptr) {
      fail(
          "its gradient needs '{}', which cannot be written in standard ONNX ops. Cut it off with "
          "stop_gradient, or train with onnxtrain.Trainer",
          node.op->name);
    }
    entry->second = node.op->decompose(node.inputs, node.attrs);
  }
  if (conditions_ != nullptr) conditions_->collect();
  return entry->second;
}

void ValueWriter::write(const Node& node) {
  Names inputs;
  for (const Value input : node.inputs) inputs.push_back(names_.at(input.id()));
  const Names outputs = export_rules().at(node.op)(out_, node, inputs);
  for (int i = 0; i < std::ssize(outputs); ++i) set_name(node.output(i), outputs[i]);
}

}  // namespace onnxtrain
