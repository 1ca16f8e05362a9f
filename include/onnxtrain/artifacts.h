#pragma once

#include <optional>
#include <string>
#include <vector>

#include "onnxtrain/arrays.h"
#include "onnxtrain/error.h"
#include "onnxtrain/source.h"

// Writes training graphs whose backward pass is in standard ONNX ops.
namespace onnxtrain {

enum class LossType : uint8_t { kMSE = 1, kCrossEntropy, kBCEWithLogits, kL1 };
enum class OptimType : uint8_t { kAdamW = 1, kSGD };

struct ArtifactOptions {
  std::vector<std::string> requires_grad{};
  std::vector<std::string> frozen_params{};
  /// Without one, the model's first output is the loss.
  std::optional<LossType> loss{};
  std::optional<OptimType> optimizer{};
  std::filesystem::path directory = ".";
  std::string prefix{};
  std::vector<std::string> additional_output_names{};
  bool nominal_checkpoint = false;
  std::vector<std::string> loss_input_names{};
  /// Values in the graph through which no gradient flows.
  std::vector<std::string> stop_gradient{};
  /// A serialized model to write in place of the one for `optimizer`.
  std::string optimizer_model{};
};

/// Writes a set of artifacts in the layout of ONNX Runtime Training. Gives any warnings.
ONNXTRAIN_API std::vector<std::string> generate_artifacts(const Source& model,
                                                          const ArtifactOptions& options);

/// Serialized models, and the parameters that they take as inputs.
struct TrainingModels {
  std::string training, eval;
  NamedTensors trainable{}, frozen{};
  std::vector<std::string> warnings{};
};

/// The two models that `generate_artifacts` would write.
ONNXTRAIN_API TrainingModels build_training_models(const Source& model,
                                                   const ArtifactOptions& options);

struct GradientGraphOptions {
  std::vector<std::string> outputs{};
  /// Inputs or initializers. Each gets the output `<name>_grad`.
  std::vector<std::string> with_respect_to{};
  /// The output whose gradient is one. Each other output takes its own as the input `<name>_grad`.
  std::string loss{};
  std::vector<std::string> stop_gradient{};
};

/// The model with its backward pass appended, serialized.
ONNXTRAIN_API std::string build_gradient_graph(const Source& model,
                                               const GradientGraphOptions& options);

/// The model as `build_gradient_graph` prepares it, serialized: with its functions inlined, at an
/// opset that has the backward pass's ops, and without the nodes that no output needs.
ONNXTRAIN_API std::string prepare_forward_graph(const Source& model);

}  // namespace onnxtrain
