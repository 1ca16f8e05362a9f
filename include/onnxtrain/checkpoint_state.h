#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "onnxtrain/source.h"
#include "onnxtrain/tensor.h"

namespace onnxtrain {

using Property = std::variant<int64_t, float, std::string>;

enum class CheckpointFormat : uint8_t { kOrt, kOnnxtrain };

struct ParameterInfo {
  DType dtype = DType::kFloat32;
  Shape shape;
  bool requires_grad = false;
};

struct SharedState;

/// The weights, gradients, optimizer state and properties that Modules work on. Copies of a
/// CheckpointState share them, and calls from several threads take turns.
class ONNXTRAIN_API CheckpointState {
 public:
  /// Reads a checkpoint of either format.
  explicit CheckpointState(const Source& checkpoint);

  /// By default in the format that was read. Gives the format written, which is onnxtrain's
  /// wherever ORT's cannot hold the state.
  CheckpointFormat save(const std::filesystem::path& path, bool include_optimizer_state = false,
                        std::optional<CheckpointFormat> format = {}) const;
  /// The format that was read.
  CheckpointFormat format() const;

  /// Sorted.
  std::vector<std::string> parameter_names() const;
  ParameterInfo parameter_info(const std::string& name) const;
  /// A copy.
  Tensor parameter(const std::string& name) const;
  void set_parameter(const std::string& name, const Tensor& value);
  /// A copy of what has been accumulated. Nothing for a frozen parameter, or before any Module.
  std::optional<Tensor> gradient(const std::string& name) const;

  std::map<std::string, Property> properties() const;
  void set_property(const std::string& name, Property value);

 private:
  friend class Module;

  std::shared_ptr<SharedState> shared_;
};

}  // namespace onnxtrain
