#pragma once

#include <memory>

#include "runtime/backend.h"

namespace onnxtrain::cpu {

// `threads` counts the caller.
std::unique_ptr<Backend> make_backend(int threads);

}  // namespace onnxtrain::cpu
