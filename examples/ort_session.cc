// A program for ONNX Runtime's training API, but for its first two lines of code. It trains the
// artifacts in the working folder, of a model from four features to three classes.
#include <onnxtrain/ort_training.h>
namespace Ort = onnxtrain::Ort;

#include <algorithm>
#include <array>
#include <iostream>
#include <random>

int main() try {
  constexpr int64_t kRows = 32;
  constexpr int64_t kSteps = 200;
  const Ort::Env env(ORT_LOGGING_LEVEL_WARNING, "example");
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(1);
  Ort::SetSeed(7);
  auto state = Ort::CheckpointState::LoadCheckpoint("checkpoint");
  Ort::TrainingSession session(env, options, state, "training_model.onnx", "eval_model.onnx",
                               "optimizer_model.onnx");
  session.RegisterLinearLRScheduler(10, kSteps, 0.05F);

  std::array<float, kRows * 4> features{};
  std::array<int64_t, kRows> labels{};
  const std::array<int64_t, 2> shape = {kRows, 4};
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  std::vector<Ort::Value> batch;
  batch.push_back(
      Ort::Value::CreateTensor(memory, features.data(), features.size(), shape.data(), 2));
  batch.push_back(Ort::Value::CreateTensor(memory, labels.data(), labels.size(), shape.data(), 1));

  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): each run is the same.
  for (int64_t step = 0; step < kSteps; ++step) {
    for (float& feature : features) feature = std::normal_distribution<float>()(random);
    for (int64_t row = 0; row < kRows; ++row) {
      const float* first = &features[row * 4];
      labels[row] = std::max_element(first, first + 3) - first;
    }
    const std::vector<Ort::Value> outputs = session.TrainStep(batch);
    if (step == 0) std::cout << "first loss " << *outputs[0].GetTensorData<float>() << "\n";
    session.OptimizerStep();
    session.SchedulerStep();
    session.LazyResetGrad();
  }
  const float loss = *session.EvalStep(batch)[0].GetTensorData<float>();
  std::cout << "last loss " << loss << "\n";

  state.AddProperty("loss", loss);
  Ort::CheckpointState::SaveCheckpoint(state, "trained_checkpoint", true);
  session.ExportModelForInferencing("trained.onnx", {"logits"});
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
