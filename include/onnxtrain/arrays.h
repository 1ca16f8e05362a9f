#pragma once

#include <filesystem>
#include <initializer_list>
#include <map>
#include <string>
#include <vector>

#include "onnxtrain/tensor.h"

namespace onnxtrain {

using NamedTensors = std::map<std::string, Tensor>;

/// The model's inputs and then the target, for one batch or for a whole data set.
struct ONNXTRAIN_API Arrays {
  Arrays() = default;
  Arrays(std::initializer_list<Tensor> tensors) : ordered(tensors) {}

  /// Reads a .npz file. Arrays saved without names keep their order.
  static Arrays load(const std::filesystem::path& path);

  std::vector<Tensor> ordered;
  /// Those that `ordered` does not cover. The target is called "target", "labels", "label" or "y".
  NamedTensors named;
  /// The file that they came from, for messages.
  std::string source;
};

}  // namespace onnxtrain
