#pragma once

#include "capi/options.h"
#include "onnxtrain/step_options.h"

namespace onnxtrain::capi {

// The options that trainers and sessions share.
StepOptions read_step_options(OptionReader& reader);

}  // namespace onnxtrain::capi
