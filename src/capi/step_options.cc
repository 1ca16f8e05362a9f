#include "capi/step_options.h"

namespace onnxtrain::capi {
namespace {

std::optional<int64_t> read_bytes(OptionReader& reader, const char* name) {
  std::optional<OnnxtrainOptions::Value> size;
  reader.read(name, size);
  if (!size) return std::nullopt;
  if (const auto* count = std::get_if<int64_t>(&*size)) return parse_bytes(std::to_string(*count));
  if (const auto* count = std::get_if<double>(&*size)) return parse_bytes(std::to_string(*count));
  return parse_bytes(std::get<std::string>(*size));
}

}  // namespace

StepOptions read_step_options(OptionReader& reader) {
  StepOptions options;
  options.precision =
      static_cast<Precision>(reader.choose("precision", {"fp32", "bf16", "fp16"}).value_or(0));
  reader.read("keep_float32", options.keep_float32);
  reader.read("keep_16_bit", options.keep_16_bit);
  reader.read("tanh_gelu", options.tanh_gelu);
  options.memory_limit = read_bytes(reader, "memory_limit");
  reader.read("recompute", options.recompute);
  reader.read("skip_padding", options.skip_padding);
  return options;
}

}  // namespace onnxtrain::capi
