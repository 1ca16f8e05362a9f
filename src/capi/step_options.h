#pragma once

#include "capi/options.h"
#include "onnxtrain/step_options.h"

namespace onnxtrain::capi {

Precision read_precision(OptionReader& reader, const char* name);

// The options that trainers and sessions share.
StepOptions read_step_options(OptionReader& reader);

}  // namespace onnxtrain::capi
