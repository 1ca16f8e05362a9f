#pragma once

#include "ort/stored_state.h"

// ONNX Runtime's checkpoint format.
namespace onnxtrain {

// `path` is where the bytes lie, if they are a file's. An error does not name it.
StoredState read_ort_checkpoint(std::span<const std::byte> bytes,
                                const std::filesystem::path* path);

// Where ONNX Runtime itself begins to put parameters in a second file.
constexpr size_t kMostCheckpointBytes = size_t{1800} << 20;

// Writes nothing and gives false if the main file would exceed `most_bytes` even so.
bool write_ort_checkpoint(const StoredState& state, const std::filesystem::path& path,
                          size_t most_bytes = kMostCheckpointBytes);

}  // namespace onnxtrain
