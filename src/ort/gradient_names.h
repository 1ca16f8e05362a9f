#pragma once

#include <string>

// The names in a training model that its writer and its readers must agree on.
namespace onnxtrain {

inline std::string gradient_name(const std::string& name) { return name + "_grad"; }

// After a parameter's name, it names the input that the gradients add up in.
inline constexpr std::string_view kBufferSuffix = "_grad.accumulation.buffer";

// Begins the name of each node in a backward pass that we write.
inline constexpr const char* kBackwardPrefix = "backward/";
// Follows it in a node that gives zeros for lack of a gradient.
inline constexpr const char* kUnreachedStem = "unreached";

// Of the metadata that lists the values in stop_gradient, one on a line.
inline constexpr const char* kStopGradientKey = "onnxtrain.stop_gradient";

}  // namespace onnxtrain
