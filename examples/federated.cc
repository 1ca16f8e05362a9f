// Federated averaging over flat buffers. Each client sees only one of three classes, and sends the
// server nothing but its weights. The artifacts in the working folder are of a model from four
// features to three classes, with SGD: averages of AdamW's rescaled steps stall on such data.
#include <onnxtrain/ort_training.h>

#include <array>
#include <iostream>
#include <random>

namespace Ort = onnxtrain::Ort;

namespace {

constexpr int64_t kClients = 3;
constexpr int64_t kRows = 64;

// Examples of a class have a larger value in that class's feature.
std::vector<Ort::Value> private_data(int64_t label) {
  const Ort::AllocatorWithDefaultOptions allocator;
  const std::array<int64_t, 2> shape = {kRows, 4};
  std::vector<Ort::Value> data;
  data.push_back(Ort::Value::CreateTensor<float>(allocator, shape.data(), 2));
  data.push_back(Ort::Value::CreateTensor<int64_t>(allocator, shape.data(), 1));
  std::mt19937 random(label);
  for (int64_t row = 0; row < kRows; ++row) {
    for (int64_t i = 0; i < shape[1]; ++i)
      data[0].At<float>({row, i}) = std::normal_distribution<float>(i == label ? 4 : 0)(random);
    data[1].At<int64_t>({row}) = label;
  }
  return data;
}

struct Client {
  explicit Client(int64_t label) : data(private_data(label)) { session.SetLearningRate(0.1F); }

  Ort::Value train_from(const Ort::Value& weights) {
    session.FromBuffer(weights);
    for (int step = 0; step < 3; ++step) {
      session.TrainStep(data);
      session.OptimizerStep();
      session.LazyResetGrad();
    }
    return session.ToBuffer(/*only_trainable=*/true);
  }

  float loss_of(const Ort::Value& weights) {
    session.FromBuffer(weights);
    return *session.EvalStep(data)[0].GetTensorData<float>();
  }

  std::vector<Ort::Value> data;
  Ort::CheckpointState state = Ort::CheckpointState::LoadCheckpoint("checkpoint");
  Ort::TrainingSession session{
      Ort::Env(),        Ort::SessionOptions(), state, "training_model.onnx",
      "eval_model.onnx", "optimizer_model.onnx"};
};

void average(const std::vector<Ort::Value>& updates, Ort::Value& weights) {
  auto* mean = weights.GetTensorMutableData<float>();
  const size_t count = weights.GetTensorTypeAndShapeInfo().GetElementCount();
  std::fill_n(mean, count, 0.F);
  for (const Ort::Value& update : updates) {
    const auto* values = update.GetTensorData<float>();
    for (size_t i = 0; i < count; ++i) mean[i] += values[i] / updates.size();
  }
}

}  // namespace

int main() try {
  std::vector<Client> clients;
  for (int64_t label = 0; label < kClients; ++label) clients.emplace_back(label);
  Ort::Value weights = clients[0].session.ToBuffer(/*only_trainable=*/true);
  for (int round = 1; round <= 40; ++round) {
    std::vector<Ort::Value> updates;
    for (Client& client : clients) updates.push_back(client.train_from(weights));
    average(updates, weights);
    float loss = 0;
    for (Client& client : clients) loss += client.loss_of(weights) / kClients;
    std::cout << "round " << round << " loss " << loss << "\n";
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
