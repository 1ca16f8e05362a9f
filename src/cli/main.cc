#include <CLI/CLI.hpp>
#include <filesystem>
#include <iostream>

#include "artifacts.h"
#include "lora_flags.h"
#include "memory_flags.h"
#include "onnxtrain/onnxtrain.h"
#include "step_flags.h"

namespace {

namespace fs = std::filesystem;
using onnxtrain::Error;

struct OptimizerFlags {
  std::string name = "adamw";
  double lr = 1e-3;
  std::optional<double> weight_decay, momentum, eps;
  std::optional<std::array<double, 2>> betas;
  bool nesterov = false;
  onnxtrain::Precision moments = onnxtrain::Precision::kFloat32;

  onnxtrain::Optimizer settings() const {
    if (name == "sgd") {
      if (betas || eps) throw Error("--betas and --eps are for --optimizer adamw");
      return onnxtrain::SGD{.lr = lr,
                            .momentum = momentum.value_or(0),
                            .weight_decay = weight_decay.value_or(0),
                            .nesterov = nesterov,
                            .moments = moments};
    }
    if (momentum || nesterov) throw Error("--momentum and --nesterov are for --optimizer sgd");
    const onnxtrain::AdamW defaults;
    return onnxtrain::AdamW{.lr = lr,
                            .betas = betas.value_or(defaults.betas),
                            .eps = eps.value_or(defaults.eps),
                            .weight_decay = weight_decay.value_or(defaults.weight_decay),
                            .moments = moments};
  }
};

// From "NAME=ROW".
std::pair<std::string, int64_t> padding_row(const std::string& setting) {
  const size_t sign = setting.rfind('=');
  int64_t row = 0;
  if (sign == std::string::npos || !CLI::detail::lexical_cast(setting.substr(sign + 1), row))
    throw Error("--padding-idx takes NAME=ROW, such as '*embed*=0', not '" + setting + "'");
  return {setting.substr(0, sign), row};
}

struct Flags {
  fs::path model, data, validation, result, trace;
  std::vector<std::string> trainable, padding_idx;
  onnxtrain::TrainerOptions trainer;
  OptimizerFlags optimizer;
  AdapterFlags adapter;
  onnxtrain::FitOptions fit;
  MemoryFlags memory;
  bool resume = false;
  bool quiet = false;

  onnxtrain::TrainerOptions trainer_options() const {
    onnxtrain::TrainerOptions options = trainer;
    options.optimizer = optimizer.settings();
    if (!trainable.empty()) options.trainable = trainable;
    for (const std::string& setting : padding_idx) options.padding_idx.insert(padding_row(setting));
    return options;
  }
};

void add_model_flags(CLI::App& command, Flags& flags) {
  command.add_option("model", flags.model, "The ONNX file")->required();
  command
      .add_option("--loss", flags.trainer.loss.name,
                  "cross_entropy, causal_lm, mse, l1, bce_with_logits, or a scalar output's name")
      ->capture_default_str();
  command.add_option("--output", flags.trainer.output,
                     "The model's output for the loss, if it has several");
  const auto add_list = [&](const char* name, std::vector<std::string>& list, std::string help) {
    return command.add_option(name, list, help += "; repeatable")->allow_extra_args(false);
  };
  add_list("--trainable", flags.trainable, "Train only what matches this name or pattern");
  add_list("--frozen", flags.trainer.frozen, "Keep what matches this name or pattern");
  add_lora_flags(command, flags.trainer.lora);
  add_list("--as-written", flags.trainer.as_written, "Leave out this repair")->delimiter(',');
  add_list("--padding-idx", flags.padding_idx,
           "NAME=ROW: an embedding's row that gets no gradient");
  add_list("--stop-gradient", flags.trainer.stop_gradient, "Stop gradients at this value");
  add_list("--eval-layers", flags.trainer.eval_layers,
           "Keep the matching Dropout and BatchNormalization in evaluation mode");
  command.add_option("--unbiased-variance", flags.trainer.unbiased_variance,
                     "For running variances: true or false. By default, true for PyTorch's files");
  add_step_flags(command, flags.trainer.step);
}

void add_loss_flags(CLI::App& command, onnxtrain::Loss& loss) {
  command.option_defaults()->group("Loss");
  command.add_option("--class-axis", loss.class_axis,
                     "The axis of the classes, where shapes do not tell");
  command.add_option("--class-weights", loss.class_weights, "A weight for each class, as 1,2,1")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_option("--ignore-index", loss.ignore_index, "The label to leave out")
      ->capture_default_str();
  command.add_option("--label-smoothing", loss.label_smoothing, "From 0 to 1");
  command.add_option("--pos-weight", loss.pos_weight, "The weight of positives in bce_with_logits")
      ->delimiter(',')
      ->allow_extra_args(false);
}

void add_optimizer_flags(CLI::App& command, OptimizerFlags& flags) {
  command.option_defaults()->group("Optimizer");
  command.add_option("--optimizer", flags.name)
      ->transform(CLI::IsMember({"adamw", "sgd"}, CLI::ignore_case))
      ->capture_default_str();
  command.add_option("--lr", flags.lr, "The learning rate")->capture_default_str();
  command.add_option("--weight-decay", flags.weight_decay, "By default 0.01 for adamw, 0 for sgd");
  command.add_option("--betas", flags.betas, "For adamw, as 0.9,0.999")->delimiter(',');
  command.add_option("--eps", flags.eps, "For adamw");
  command.add_option("--momentum", flags.momentum, "For sgd");
  command.add_flag("--nesterov", flags.nesterov, "For sgd");
  add_precision_flag(command, "--moments", flags.moments, "bf16 halves the optimizer's state");
}

void add_fit_flags(CLI::App& command, Flags& flags) {
  command.add_option("data", flags.data, "A .npz file with the inputs and the target")->required();
  command.add_option("-o,--out", flags.result, "Where to write the trained model")->required();
  command.add_option("--validation", flags.validation, "A .npz file to evaluate after each epoch");
  command.add_option("--epochs", flags.fit.epochs)->capture_default_str();
  command.add_option("--batch-size", flags.fit.batch_size)->capture_default_str();
  command.add_flag("!--no-shuffle", flags.fit.shuffle, "Take the rows in order");
  command.add_option("--seed", flags.trainer.seed, "For shuffling and dropout")
      ->capture_default_str();
  command.add_option("--threads", flags.trainer.threads,
                     "By default, all that the process may use");
  auto* checkpoint = command.add_option("--checkpoint", flags.fit.checkpoint,
                                        "Save a checkpoint here after each epoch");
  command.add_flag("--resume", flags.resume, "Continue from the checkpoint")->needs(checkpoint);
  command.add_option("--save-frozen", flags.trainer.save_frozen,
                     "Whether checkpoints hold the frozen weights. By default, false with LoRA");
  add_adapter_flags(command, flags.adapter);
  command.add_flag("-q,--quiet", flags.quiet, "Show no progress");
  command
      .add_option("--profile", flags.trace, "Show where the time goes, and write a Perfetto trace")
      ->expected(0, 1)
      ->default_str("profile.json");
  add_loss_flags(command, flags.trainer.loss);
  add_optimizer_flags(command, flags.optimizer);
}

void add_library_flag(CLI::App& command) {
  const auto load = [](const std::vector<std::string>& paths) {
    for (const std::string& path : paths) onnxtrain::register_custom_ops_library(path);
  };
  command
      .add_option_function<std::vector<std::string>>(
          "--custom-op-library", load, "Load custom ops from this shared library; repeatable")
      ->allow_extra_args(false)
      ->group("Custom ops");
}

void check_destinations(const Flags& flags) {
  std::vector<fs::path> taken{flags.model, flags.data, flags.validation};
  for (const fs::path& path : {flags.fit.checkpoint, flags.result, flags.trace}) {
    if (path.empty()) continue;
    for (const fs::path& other : taken) {
      if (!other.empty() && weakly_canonical(absolute(path)) == weakly_canonical(absolute(other))) {
        throw Error("writing '" + path.string() +
                    "' would overwrite another file of this run. Choose a new name");
      }
    }
    onnxtrain::check_writable(taken.emplace_back(path));
  }
}

int fit(Flags flags) {
  check_destinations(flags);
  onnxtrain::Trainer trainer(flags.model, flags.trainer_options());
  for (const std::string& warning : trainer.warnings()) std::cerr << "warning: " << warning << "\n";
  const onnxtrain::Arrays data = onnxtrain::Arrays::load(flags.data);
  if (!flags.validation.empty()) flags.fit.validation = onnxtrain::Arrays::load(flags.validation);
  prepare_adapter(trainer, flags.adapter);
  if (flags.resume) trainer.load(flags.fit.checkpoint);
  if (flags.quiet) flags.fit.console = {};
  if (!flags.trace.empty()) trainer.start_profile();
  trainer.fit(data, flags.fit);
  if (!flags.adapter.save.empty()) trainer.save_adapter(flags.adapter.save, flags.adapter.root);
  trainer.export_model(flags.result, flags.adapter.merge);
  if (!flags.quiet) std::cerr << "wrote " << flags.result.string() << "\n";
  if (flags.trace.empty()) return 0;
  const onnxtrain::Profile profile = trainer.stop_profile();
  std::cout << profile.table();
  profile.save_trace(flags.trace);
  if (!flags.quiet) std::cerr << "wrote " << flags.trace.string() << "\n";
  return 0;
}

int inspect(const Flags& flags) {
  const onnxtrain::Inspection inspection = onnxtrain::inspect(flags.model, flags.trainer_options());
  std::cout << inspection.report;
  if (inspection.trainable && flags.memory.wanted)
    std::cout << "\n" << flags.memory.report(flags.model, flags.trainer_options()).table();
  return inspection.trainable ? 0 : 1;
}

int run(int argc, char** argv) {
  CLI::App app("Trains ONNX models.", "onnxtrain");
  app.set_version_flag("--version", std::string(onnxtrain::version()));
  app.require_subcommand(1);
  Flags flags;
  CLI::App& fit_command = *app.add_subcommand("fit", "Train a model and write the result");
  add_model_flags(fit_command, flags);
  add_fit_flags(fit_command, flags);
  add_model_flags(*app.add_subcommand("inspect", "Show what would train, what would not, and why"),
                  flags);
  flags.memory.add_to(*app.get_subcommand("inspect"));
  const CLI::App& artifacts_command = add_artifacts_command(app);
  for (CLI::App* command : app.get_subcommands({})) add_library_flag(*command);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (artifacts_command.parsed()) return 0;
  return fit_command.parsed() ? fit(flags) : inspect(flags);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "onnxtrain: error: " << error.what() << "\n";
    return 1;
  }
}
