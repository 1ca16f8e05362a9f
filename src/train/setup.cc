#include "train/setup.h"

#include <fnmatch.h>

#include <algorithm>

#include "base/error.h"
#include "onnx/diagnose.h"
#include "onnx/walk.h"
#include "train/loss.h"

namespace onnxtrain {
namespace {

using Role = Weight::Role;

std::string choose_output(const Model& model, const TrainerOptions& options) {
  Names names;
  for (const Port& port : model.outputs()) names.push_back(port.name);
  const auto exists = [&](const std::string& name) { return std::ranges::count(names, name) > 0; };
  if (!is_built_in(options.loss)) {
    if (exists(options.loss.name)) return options.loss.name;
    fail(
        "the loss '{}' is unknown. Choose cross_entropy, mse, l1, bce_with_logits or a scalar "
        "output of {}: {}",
        options.loss.name, model.label, quoted_names(names));
  }
  if (!options.output.empty()) {
    if (exists(options.output) || is_computed(model, options.output)) return options.output;
    fail("{} has no output '{}'. Choose from {}", model.label, options.output, quoted_names(names));
  }
  if (names.size() == 1) return names[0];
  if (exists("logits")) return "logits";
  fail("{} has {} outputs. Say with output which of them the loss is for: {}", model.label,
       names.size(), quoted_names(names));
}

bool names_it(const std::string& pattern, const Weight& weight) {
  return pattern == weight.name || pattern == weight.original_name ||
         std::ranges::count(weight.ties, pattern, &Weight::Tie::name) > 0;
}

bool matches(const std::string& pattern, const Weight& weight) {
  const auto glob = [&](const std::string& name) {
    return !name.empty() && fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  };
  return names_it(pattern, weight) || glob(weight.name) || glob(weight.original_name) ||
         std::ranges::any_of(weight.ties, glob, &Weight::Tie::name);
}

const std::string* first_match(const Names& patterns, const Weight& weight) {
  const auto found = std::ranges::find_if(
      patterns, [&](const std::string& pattern) { return matches(pattern, weight); });
  return found == patterns.end() ? nullptr : &*found;
}

void require_matches(const char* option, const Names& patterns,
                     const std::vector<Choice>& choices) {
  Names parameters;
  for (const Choice& choice : choices) {
    const Weight& weight = choice.weight;
    if (weight.role == Role::kParameter)
      parameters.push_back(weight.original_name.empty() ? weight.name : weight.original_name);
  }
  for (const std::string& pattern : patterns) {
    if (std::ranges::any_of(choices,
                            [&](const Choice& choice) { return matches(pattern, choice.weight); }))
      continue;
    fail(
        "'{}' in {} matches no parameter. A pattern must match a whole name, as '*fc*' does. The "
        "parameters are {}; "
        "`onnxtrain inspect` lists them all",
        pattern, option, quoted_names(parameters));
  }
}

void choose_parameter(Choice& choice, const TrainerOptions& options) {
  Weight& weight = choice.weight;
  // A pattern chooses among the parameters, but an exact name can overrule the guess of a constant.
  if (weight.role == Role::kConstant && options.trainable &&
      std::ranges::any_of(*options.trainable,
                          [&](const std::string& name) { return names_it(name, weight); })) {
    weight.role = Role::kParameter;
    weight.reason = "named in trainable";
  }
  if (weight.role != Role::kParameter) return;
  if (const std::string* pattern = first_match(options.frozen, weight)) {
    choice.why_fixed = text("frozen by '{}'", *pattern);
  } else if (options.trainable && first_match(*options.trainable, weight) == nullptr) {
    choice.why_fixed = "not in trainable";
  }
  choice.changes = choice.why_fixed.empty();
}

// A layer's statistics are kept where its scale is, or where `frozen` names one of them.
void choose_statistics(std::vector<Choice>& choices, const TrainerOptions& options) {
  std::map<std::string, bool> parameter_changes;
  std::set<std::string> frozen_layers;
  for (const auto& [weight, changes, why_fixed] : choices) {
    if (weight.role == Role::kParameter) parameter_changes[weight.name] = changes;
    if (weight.role == Role::kStatistic && first_match(options.frozen, weight) != nullptr)
      frozen_layers.insert(weight.layer);
  }
  for (Choice& choice : choices) {
    const Weight& weight = choice.weight;
    if (weight.role != Role::kStatistic) continue;
    const auto scale = parameter_changes.find(weight.scale);
    const bool chosen = !options.trainable || first_match(*options.trainable, weight) != nullptr;
    choice.changes = !frozen_layers.contains(weight.layer) &&
                     (scale == parameter_changes.end() ? chosen : scale->second);
    if (!choice.changes) choice.why_fixed = "its layer is frozen";
  }
}

}  // namespace

Setup::Setup(Model read, const TrainerOptions& options)
    : model(std::move(read)), output(choose_output(model, options)), prediction(output) {
  const Names squashing = options.loss.name == "cross_entropy"     ? Names{"Softmax", "LogSoftmax"}
                          : options.loss.name == "bce_with_logits" ? Names{"Sigmoid"}
                                                                   : Names{};
  if (const auto logits = input_of_last_op(model, output, squashing)) {
    prediction = logits->input;
    notes.push_back(
        text("The model ends in {}, so the loss reads its input '{}'.", logits->op, prediction));
  }

  for (Weight& weight : find_weights(model, prediction)) choices.push_back({std::move(weight)});
  if (options.trainable) require_matches("trainable", *options.trainable, choices);
  require_matches("frozen", options.frozen, choices);
  for (Choice& choice : choices) choose_parameter(choice, options);
  choose_statistics(choices, options);

  const std::set<std::string> needed = needed_sources(model, prediction);
  for (Port& port : model.inputs())
    (needed.contains(port.name) ? inputs : unused_inputs).push_back(std::move(port));
  warnings = lost_in_export(model);
}

bool Setup::trains_anything() const {
  return std::ranges::any_of(choices, [](const Choice& choice) {
    return choice.changes && choice.weight.role == Role::kParameter;
  });
}

}  // namespace onnxtrain
