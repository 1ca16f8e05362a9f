#pragma once

#include <charconv>

#include "base/error.h"
#include "train/safetensors.h"

// What the checkpoints of a Trainer and of a CheckpointState share. See docs/checkpoints.md.
namespace onnxtrain {

// The `optimizer` of a checkpoint that holds only weights.
constexpr std::string_view kNoOptimizer = "none";

std::string checksum_of(const SafeTensors& file);

// Checks the format, its version and the checksum. An error does not name the file.
SafeTensors read_checkpoint_file(const MappedFile& mapped);
// Adds those three.
void write_checkpoint_file(SafeTensors file, const std::filesystem::path& path);

std::string slot_key(std::string_view slot, std::string_view parameter);
std::string requires_grad_key(std::string_view parameter);

template <class Number>
Number parse_number(std::string_view written, std::string_view key) {
  Number number{};
  if (std::from_chars(written.data(), written.data() + written.size(), number).ec != std::errc())
    fail("its '{}' is not a number. Use another copy", key);
  return number;
}

template <class Number>
void read_number(const SafeTensors& file, const std::string& key, Number& number) {
  const auto found = file.metadata.find(key);
  if (found == file.metadata.end()) fail("its '{}' is missing", key);
  number = parse_number<Number>(found->second, key);
}

}  // namespace onnxtrain
