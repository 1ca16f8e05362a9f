#pragma once

#include <CLI/CLI.hpp>
#include <filesystem>

#include "onnxtrain/trainer.h"

// `inspect --memory`, and the flags that describe its batch.
struct MemoryFlags {
  bool wanted = false;
  std::vector<std::string> shapes;

  void add_to(CLI::App& command);
  onnxtrain::MemoryReport report(const std::filesystem::path& model,
                                 const onnxtrain::TrainerOptions& options) const;
};
