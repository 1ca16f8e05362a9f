#pragma once

#include <cstddef>
#include <memory>

namespace onnxtrain {

// A cache line, and the widest vector that the kernels use.
constexpr size_t kAlignment = 64;

// Uninitialised and aligned; never null. Throws Error when memory runs out.
std::shared_ptr<std::byte> allocate(size_t bytes);

}  // namespace onnxtrain
