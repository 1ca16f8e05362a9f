#include "step_flags.h"

namespace {

using onnxtrain::Precision;

const std::map<std::string, Precision> kPrecisions{
    {"fp32", Precision::kFloat32}, {"bf16", Precision::kBFloat16}, {"fp16", Precision::kFloat16}};

}  // namespace

void add_step_flags(CLI::App& command, onnxtrain::StepOptions& options) {
  CLI::App& group = *command.add_option_group("Precision and memory");
  const auto add_list = [&](const char* name, std::vector<std::string>& list, std::string help) {
    group.add_option(name, list, help += "; repeatable, or with commas")
        ->allow_extra_args(false)
        ->delimiter(',');
  };
  group
      .add_option_function<std::string>(
          "--precision", [&](const std::string& name) { options.precision = kPrecisions.at(name); },
          "Of matrix operands and saved activations")
      ->transform(CLI::IsMember(kPrecisions, CLI::ignore_case))
      ->default_str("fp32");
  add_list("--keep-float32", options.keep_float32, "An op type or node pattern to keep in float32");
  add_list("--keep-16-bit", options.keep_16_bit, "An exception to --keep-float32");
  group.add_flag("--tanh-gelu", options.tanh_gelu, "Compute each GELU by its tanh approximation");
  group.add_option_function<std::string>(
      "--memory-limit",
      [&](const std::string& size) { options.memory_limit = onnxtrain::parse_bytes(size); },
      "Such as 600MB or 1.5GiB, or a number of bytes");
  add_list("--recompute", options.recompute, "What the backward pass computes again");
  group.add_flag("!--no-skip-padding", options.skip_padding,
                 "Compute ignored labels and padded tokens too");
}
