#pragma once

#include <CLI/CLI.hpp>

#include "onnxtrain/step_options.h"

// Adds a flag for each of the options, which must outlive the command.
void add_step_flags(CLI::App& command, onnxtrain::StepOptions& options);
