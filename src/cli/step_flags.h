#pragma once

#include <CLI/CLI.hpp>

#include "onnxtrain/step_options.h"

// What these fill must outlive the command.

void add_precision_flag(CLI::App& command, const char* name, onnxtrain::Precision& precision,
                        const char* help);

// Adds a flag for each of the options.
void add_step_flags(CLI::App& command, onnxtrain::StepOptions& options);
