#pragma once

#include <fnmatch.h>

#include <algorithm>

#include "onnx/model.h"

namespace onnxtrain {

// Whether one of the names is the pattern itself, or matches it as a glob.
inline bool matches(const std::string& pattern, const Names& names) {
  return std::ranges::any_of(names, [&](const std::string& name) {
    return !name.empty() && (name == pattern || fnmatch(pattern.c_str(), name.c_str(), 0) == 0);
  });
}

}  // namespace onnxtrain
