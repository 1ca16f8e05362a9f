#pragma once

#include <string_view>

#include "onnx/raw_data.h"

namespace onnxtrain {

constexpr std::string_view kOrtModelIdentifier = "ORTM";
constexpr std::string_view kOrtCheckpointIdentifier = "ODTC";

// Names the graph of a converted model, which tells its readers that ORT has optimized it.
constexpr std::string_view kOrtGraphName = "converted from .ort";

// Whether the bytes begin like a FlatBuffer of this kind.
bool has_identifier(std::span<const std::byte> bytes, std::string_view identifier);

// The ONNX model that a .ort file holds. `label` is how an error names the file.
SplitModel convert_ort_model(std::span<const std::byte> bytes, const std::string& label);

}  // namespace onnxtrain
