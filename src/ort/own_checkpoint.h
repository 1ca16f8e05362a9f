#pragma once

#include "base/file.h"
#include "ort/stored_state.h"

// A StoredState in the format of a Trainer's checkpoints, which docs/checkpoints.md describes.
namespace onnxtrain {

// An error does not name the file.
StoredState read_own_checkpoint(const MappedFile& mapped);
void write_own_checkpoint(const StoredState& state, const std::filesystem::path& path);

}  // namespace onnxtrain
