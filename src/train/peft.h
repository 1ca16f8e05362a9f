#pragma once

#include <filesystem>

#include "train/lora.h"
#include "train/state.h"

// An adapter alone, as the folder that Hugging Face's PEFT reads and writes. See docs/lora.md.
namespace onnxtrain {

// `root` is the submodule that PEFT will wrap, or "" for the whole exported module.
void save_adapter(const State& state, const Adaptation& adaptation, const LoRA& lora,
                  const std::filesystem::path& folder, const std::string& root);

// Throws what `save_adapter` would, and leaves no file or folder.
void check_save_adapter(const State& state, const Adaptation& adaptation, const LoRA& lora,
                        const std::filesystem::path& folder, const std::string& root);

// Checks the whole folder before it changes any of `state`.
void load_adapter(State& state, const Adaptation& adaptation, const LoRA& lora,
                  const std::filesystem::path& folder);

}  // namespace onnxtrain
