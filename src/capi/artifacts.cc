#include "onnxtrain/artifacts.h"

#include <cstdio>

#include "capi/options.h"

using namespace onnxtrain;
using namespace onnxtrain::capi;

namespace {

ArtifactOptions artifact_options(const OnnxtrainOptions* given) {
  OptionReader reader(given, "generate_artifacts");
  ArtifactOptions options;
  reader.read("requires_grad", options.requires_grad);
  reader.read("frozen_params", options.frozen_params);
  // Both enums count from one.
  if (const auto loss = reader.choose("loss", {"mse", "cross_entropy", "bce_with_logits", "l1"}))
    options.loss = static_cast<LossType>(*loss + 1);
  if (const auto optimizer = reader.choose("optimizer", {"adamw", "sgd"}))
    options.optimizer = static_cast<OptimType>(*optimizer + 1);
  reader.read("artifact_directory", options.directory);
  reader.read("prefix", options.prefix);
  reader.read("additional_output_names", options.additional_output_names);
  reader.read("nominal_checkpoint", options.nominal_checkpoint);
  reader.read("loss_input_names", options.loss_input_names);
  reader.read("stop_gradient", options.stop_gradient);
  reader.finish();
  return options;
}

void generate(const Source& model, const OnnxtrainOptions* options, OnnxtrainStrings** warnings) {
  std::vector<std::string> lines = generate_artifacts(model, artifact_options(options));
  if (warnings != nullptr) {
    *warnings = new OnnxtrainStrings{std::move(lines)};
    return;
  }
  for (const std::string& line : lines) std::fprintf(stderr, "onnxtrain: %s\n", line.c_str());
}

}  // namespace

OnnxtrainError* onnxtrain_generate_artifacts(const char* model_path,
                                             const OnnxtrainOptions* options,
                                             OnnxtrainStrings** warnings) try {
  if (warnings != nullptr) *warnings = nullptr;
  generate(std::filesystem::path(NEED(model_path)), options, warnings);
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_generate_artifacts_from_buffer(const void* model, size_t size,
                                                         const OnnxtrainOptions* options,
                                                         OnnxtrainStrings** warnings) try {
  if (warnings != nullptr) *warnings = nullptr;
  generate(NEED_BYTES(model, size), options, warnings);
  return nullptr;
}
OR_ERROR
