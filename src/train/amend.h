#pragma once

#include "train/setup.h"

namespace onnxtrain {

// Fills in `setup.amendments` from the options and from what the exporter recorded, with a note
// for each. Throws for a name or pattern that matches nothing.
void choose_amendments(Setup& setup, const TrainerOptions& options);

}  // namespace onnxtrain
