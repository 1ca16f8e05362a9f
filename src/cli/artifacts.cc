#include "artifacts.h"

#include <iostream>

#include "onnxtrain/artifacts.h"

namespace {

using onnxtrain::LossType;
using onnxtrain::OptimType;

const std::map<std::string, LossType> kLosses{{"mse", LossType::kMSE},
                                              {"cross_entropy", LossType::kCrossEntropy},
                                              {"bce_with_logits", LossType::kBCEWithLogits},
                                              {"l1", LossType::kL1}};
const std::map<std::string, OptimType> kOptimizers{{"adamw", OptimType::kAdamW},
                                                   {"sgd", OptimType::kSGD}};

struct Flags {
  std::filesystem::path model;
  std::string loss, optimizer;
  bool ort_format = false;
  onnxtrain::ArtifactOptions options;
};

void generate(Flags& flags) {
  if (flags.ort_format) {
    throw onnxtrain::Error(
        "only ONNX Runtime writes .ort files. Leave out --ort-format, and then run: python -m "
        "onnxruntime.tools.convert_onnx_models_to_ort --optimization_style Fixed " +
        flags.options.directory.string());
  }
  if (!flags.loss.empty()) flags.options.loss = kLosses.at(flags.loss);
  if (!flags.optimizer.empty()) flags.options.optimizer = kOptimizers.at(flags.optimizer);
  for (const std::string& warning : generate_artifacts(flags.model, flags.options))
    std::cerr << "warning: " << warning << "\n";
}

}  // namespace

CLI::App& add_artifacts_command(CLI::App& app) {
  const auto flags = std::make_shared<Flags>();
  onnxtrain::ArtifactOptions& options = flags->options;
  CLI::App& command =
      *app.add_subcommand("artifacts", "Write the files that ONNX Runtime Training trains from");
  command.add_option("model", flags->model, "The ONNX file")->required();
  const auto add_list = [&](const char* name, std::vector<std::string>& list, std::string help) {
    return command.add_option(name, list, help += "; repeatable, or with commas")
        ->allow_extra_args(false)
        ->delimiter(',');
  };
  add_list("--requires-grad", options.requires_grad, "An initializer to train")->required();
  add_list("--frozen-params", options.frozen_params, "An initializer to keep in the checkpoint");
  command.add_option("--loss", flags->loss, "Without one, the first output is the loss")
      ->transform(CLI::IsMember(kLosses, CLI::ignore_case));
  command.add_option("--optimizer", flags->optimizer, "Without one, no optimizer model is written")
      ->transform(CLI::IsMember(kOptimizers, CLI::ignore_case));
  command.add_option("-o,--out", options.directory, "The folder to write to")
      ->capture_default_str();
  command.add_option("--prefix", options.prefix, "The start of each file's name");
  add_list("--additional-output", options.additional_output_names,
           "A tensor to give after the loss");
  add_list("--loss-input", options.loss_input_names, "The prediction, and then the target");
  add_list("--stop-gradient", options.stop_gradient, "A tensor that no gradient flows through");
  command.add_flag("--nominal-checkpoint", options.nominal_checkpoint,
                   "Also write a checkpoint without values");
  command.add_flag("--ort-format", flags->ort_format, "Refused, with the command that converts");
  return *command.callback([flags] { generate(*flags); });
}
