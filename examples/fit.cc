#include <onnxtrain/onnxtrain.h>

#include <iostream>

int main() try {
  onnxtrain::Trainer trainer("model.onnx", {.optimizer = onnxtrain::AdamW{.lr = 1e-3}});
  const auto held_out = onnxtrain::Arrays::load("test.npz");
  trainer.fit(onnxtrain::Arrays::load("train.npz"), {.epochs = 5, .validation = held_out});
  std::cout << "loss " << trainer.evaluate(held_out).loss << "\n";
  trainer.export_model("trained.onnx");
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
