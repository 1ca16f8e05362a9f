#pragma once

#include <CLI/CLI.hpp>

// Adds `onnxtrain artifacts`, which does its work as soon as it is parsed.
CLI::App& add_artifacts_command(CLI::App& app);
