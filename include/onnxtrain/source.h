#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <variant>

namespace onnxtrain {

/// A file, or its contents. The contents are needed only during the call that takes them.
using Source = std::variant<std::filesystem::path, std::span<const std::byte>>;

}  // namespace onnxtrain
