#pragma once

#include <fmt/base.h>

#include <cstdint>
#include <span>
#include <string>

#include "onnxtrain/error.h"

namespace onnxtrain {

std::string format_arguments(fmt::string_view pattern, fmt::format_args arguments);

// fmt::format, without the cost of compiling <fmt/format.h> into every file.
template <class... Args>
std::string text(fmt::format_string<Args...> pattern, Args&&... args) {
  return format_arguments(pattern.get(), fmt::make_format_args(args...));
}

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> pattern, Args&&... args) {
  throw Error(format_arguments(pattern.get(), fmt::make_format_args(args...)));
}

std::string join(std::span<const std::string> parts, std::string_view separator = ", ");

// "'a', 'b' and 3 more", for messages about lists of any length.
std::string quoted_names(std::span<const std::string> names);

// "[2, 3]"
std::string to_string(std::span<const int64_t> numbers);

}  // namespace onnxtrain
