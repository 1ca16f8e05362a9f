#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "onnxtrain/checkpoint_state.h"
#include "onnxtrain/step_options.h"

// Trains the artifacts of ONNX Runtime Training, a step at a time. Copies of each object share it.
namespace onnxtrain {

struct ModuleOptions {
  /// By default, as many as the process may use.
  std::optional<int> threads{};
  /// Values in the graph through which no gradient flows.
  std::vector<std::string> stop_gradient{};
  StepOptions step{};
};

class ONNXTRAIN_API Module {
 public:
  Module(const Source& training_model, const CheckpointState& state,
         const std::optional<Source>& eval_model = {}, const ModuleOptions& options = {});

  /// Runs the training model, and adds to the gradients. An undefined Tensor skips an input. With
  /// a `loss_scale`, the step uses that, and the optimizer then leaves the scaler alone.
  std::vector<Tensor> train_step(std::span<const Tensor> inputs,
                                 std::optional<double> loss_scale = {});
  std::vector<Tensor> eval_step(std::span<const Tensor> inputs);
  /// Makes the next `train_step` replace the gradients.
  void lazy_reset_grad();
  /// The one in the options, or else fp16's default.
  std::optional<LossScaler> loss_scaler() const;

  /// Of the training model, or else of the eval model, which has none if it is absent.
  const std::vector<std::string>& input_names(bool training) const;
  const std::vector<std::string>& output_names(bool training) const;

  /// A flat buffer is float32, with the parameters in the order of the training model's inputs.
  int64_t parameters_size(bool trainable_only) const;
  Tensor parameters_buffer(bool trainable_only) const;
  void set_parameters(const Tensor& buffer, bool trainable_only);

  /// Writes the part of the eval model that computes `outputs`, with the current weights.
  void export_model(const std::filesystem::path& path,
                    const std::vector<std::string>& outputs) const;

  struct Impl;

 private:
  friend class ModuleOptimizer;

  std::shared_ptr<Impl> impl_;
};

class ONNXTRAIN_API ModuleOptimizer {
 public:
  ModuleOptimizer(const Source& optimizer_model, const Module& module,
                  Precision moments = Precision::kFloat32);

  /// Updates the weights. The gradients stay as they are.
  void step();
  /// False if the last step was skipped, because the scaled gradients overflowed.
  bool all_finite() const;
  double learning_rate() const;
  void set_learning_rate(double rate);
  /// The number of updates so far, which a checkpoint keeps.
  int64_t steps() const;

  struct Impl;

 private:
  std::shared_ptr<Impl> impl_;
};

/// Raises the rate from zero over the warm-up steps, then lowers it to zero at the last step.
class ONNXTRAIN_API LinearSchedule {
 public:
  /// Sets the rate for the optimizer's next step.
  LinearSchedule(ModuleOptimizer optimizer, int64_t warmup_steps, int64_t total_steps,
                 double initial_rate);

  /// Call it after each of the optimizer's steps.
  void step();

 private:
  ModuleOptimizer optimizer_;
  int64_t warmup_steps_, total_steps_;
  double initial_rate_;
};

/// For the dropout of the Modules that are made after this call.
ONNXTRAIN_API void set_seed(uint64_t seed);

}  // namespace onnxtrain
