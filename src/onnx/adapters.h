#pragma once

#include "onnx/linear_layers.h"

// Low-rank adapters as standard nodes: a layer's result gains scale * dropout(x) x A' x B'.
namespace onnxtrain {

struct Adapter {
  // The initializers, under PEFT's names and in its layouts: [rank, inputs] and [outputs, rank].
  std::string a_name() const { return layer.module + ".lora_A.weight"; }
  std::string b_name() const { return layer.module + ".lora_B.weight"; }
  // The name of a value that it adds beside one of the layer's products.
  std::string value_name(size_t product, std::string_view role) const;
  // The layer's own result there.
  std::string base_name(size_t product) const { return value_name(product, "base"); }

  LinearLayer layer;
  double scale = 1;
  double dropout = 0;
  Names added{};    // Its values and initializers.
  Names readers{};  // For each product: the first of those values, which reads the layer's input.
};

// Adds the adapters' nodes. The model must already hold each A and B.
void insert_adapters(Model& model, std::vector<Adapter>& adapters);

// A copy of the model without the adapters of its float layers, which are added to their matrices
// instead. `weights` has the current values of its initializers, and gets the sums.
Model with_adapters_merged(const Model& adapted, const std::vector<Adapter>& adapters,
                           TensorMap& weights);

}  // namespace onnxtrain
