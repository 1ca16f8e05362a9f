#include "train/checkpoint_file.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace onnxtrain {
namespace {

constexpr std::string_view kFormat = "onnxtrain";
constexpr int64_t kFormatVersion = 1;

}  // namespace

// Covers the content and not its arrangement, so any safetensors writer may copy a checkpoint.
std::string checksum_of(const SafeTensors& file) {
  XXH3_state_t hash;
  XXH3_INITSTATE(&hash);
  XXH3_64bits_reset(&hash);
  const auto add_line = [&](const std::string& line) {
    XXH3_64bits_update(&hash, line.data(), line.size());
  };
  for (const auto& [key, value] : file.metadata) {
    if (key != "checksum") add_line(text("{}={}\n", key, value));
  }
  for (const auto& [name, tensor] : file.tensors) {
    add_line(text("{}={}{}\n", name, name_of(tensor.dtype()), to_string(tensor.shape())));
    XXH3_64bits_update(&hash, tensor.data(), tensor.byte_size());
  }
  return text("xxh3:{:016x}", XXH3_64bits_digest(&hash));
}

SafeTensors read_checkpoint_file(const MappedFile& mapped) {
  SafeTensors file = SafeTensors::read(mapped);
  if (file.metadata["format"] != kFormat) fail("it is not an onnxtrain checkpoint");
  int64_t version = 0;
  read_number(file, "format_version", version);
  if (version > kFormatVersion)
    fail("it has format version {}, and this release reads up to {}. Update onnxtrain", version,
         kFormatVersion);
  if (file.metadata["checksum"] != checksum_of(file))
    fail("it is damaged: its checksum does not match. Use another copy");
  return file;
}

void write_checkpoint_file(SafeTensors file, const std::filesystem::path& path) {
  file.metadata["format"] = kFormat;
  file.metadata["format_version"] = std::to_string(kFormatVersion);
  file.metadata["checksum"] = checksum_of(file);
  file.write(path);
}

std::string slot_key(std::string_view slot, std::string_view parameter) {
  return text("optimizer/{}/{}", slot, parameter);
}

std::string requires_grad_key(std::string_view parameter) {
  return text("requires_grad/{}", parameter);
}

}  // namespace onnxtrain
