#pragma once

#include <CLI/CLI.hpp>
#include <filesystem>

#include "onnxtrain/trainer.h"

// Where adapters come from and go to.
struct AdapterFlags {
  std::filesystem::path load, save;
  std::string root;
  bool merge = true;
};

// Any of these turns LoRA on.
inline void add_lora_flags(CLI::App& command, std::optional<onnxtrain::LoRA>& lora) {
  using onnxtrain::LoRA;
  const auto add = [&]<class Field>(const char* name, Field LoRA::* field, const char* help) {
    const auto set = [&lora, field](const Field& value) {
      (lora ? *lora : lora.emplace()).*field = value;
    };
    return command.add_option_function<Field>(name, set, help)->group("LoRA");
  };
  add("--lora-rank", &LoRA::rank, "Train adapters of this rank; by default 8");
  add("--lora-alpha", &LoRA::alpha, "Scale them by this over the rank; by default 16");
  add("--lora-dropout", &LoRA::dropout, "On their input; by default 0");
  add("--lora-targets", &LoRA::targets,
      "Adapt the linear layers that match, and not all but the last; repeatable")
      ->allow_extra_args(false);
}

inline void add_adapter_flags(CLI::App& command, AdapterFlags& flags) {
  command.add_option("--load-adapter", flags.load, "Start from this folder in PEFT's layout")
      ->group("LoRA");
  auto* save = command.add_option("--save-adapter", flags.save, "Also write such a folder");
  command.add_option("--adapter-root", flags.root, "The submodule that PEFT will wrap")
      ->group("LoRA")
      ->needs(save->group("LoRA"));
  command.add_flag("!--no-merge", flags.merge, "Export the adapters as nodes of their own")
      ->group("LoRA");
}

// Loads the adapter to start from, and fails now if the result could not be saved.
inline void prepare_adapter(onnxtrain::Trainer& trainer, const AdapterFlags& flags) {
  if (!flags.load.empty()) trainer.load_adapter(flags.load);
  if (!flags.save.empty()) trainer.check_save_adapter(flags.save, flags.root);
}
