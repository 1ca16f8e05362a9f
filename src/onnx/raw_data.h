#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace onnxtrain {

// A serialized model taken apart, so that protobuf makes no copy of its weights.
struct SplitModel {
  std::string rest;  // The model without the `raw_data` of its main graph's initializers.
  std::vector<std::optional<std::span<const std::byte>>> raw_data;  // For each of those.
};

// Gives nothing if the bytes are no protobuf message.
std::optional<SplitModel> split_raw_data(std::span<const std::byte> model);

}  // namespace onnxtrain
