#include "memory_flags.h"

#include <charconv>

namespace {

// From "NAME=8x512".
std::pair<std::string, onnxtrain::Shape> named_shape(const std::string& setting) {
  const size_t sign = setting.rfind('=');
  onnxtrain::Shape shape;
  bool is_valid = sign != std::string::npos;
  for (const std::string& size : CLI::detail::split(setting.substr(sign + 1), 'x')) {
    const char* end = size.data() + size.size();
    const bool is_number = std::from_chars(size.data(), end, shape.emplace_back()).ptr == end;
    is_valid = is_valid && is_number && shape.back() > 0;
  }
  if (!is_valid) {
    throw onnxtrain::Error("--shape takes NAME=SIZES, such as input_ids=8x512, not '" + setting +
                           "'");
  }
  return {setting.substr(0, sign), shape};
}

}  // namespace

void MemoryFlags::add_to(CLI::App& command) {
  auto* memory = command.add_flag("--memory", wanted,
                                  "Show what a step needs, and what each choice saves and costs");
  command.add_option("--shape", shapes, "NAME=8x512: an array's shape in the batch; repeatable")
      ->allow_extra_args(false)
      ->needs(memory);
}

onnxtrain::MemoryReport MemoryFlags::report(const std::filesystem::path& model,
                                            const onnxtrain::TrainerOptions& options) const {
  std::map<std::string, onnxtrain::Shape> given;
  for (const std::string& setting : shapes) given.insert(named_shape(setting));
  return onnxtrain::Trainer(model, options).memory_for_shapes(given);
}
