#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "onnxtrain/source.h"
#include "onnxtrain/tensor.h"

// Protobuf's headers are slow to compile, so only the files that walk a model include them.
namespace onnx {
class AttributeProto;
class FunctionProto;
class GraphProto;
class ModelProto;
class NodeProto;
class TensorProto;
}  // namespace onnx

namespace onnxtrain {

using Names = std::vector<std::string>;
using TensorMap = std::map<std::string, Tensor>;

// An input or output as the file declares it.
struct Port {
  struct Axis {
    int64_t size = -1;  // Negative if it varies.
    std::string name;
  };

  std::string name;
  std::optional<DType> dtype;  // Nothing unless it is a numeric tensor.
  std::optional<std::vector<Axis>> shape;

  // "float32[batch, 10]"
  std::string type_text() const;
};

// A parsed ONNX file with its nodes in running order.
struct Model {
  std::string label;  // How messages name it.
  // The main graph's initializers keep their type and shape here, and their data in `initializers`.
  std::shared_ptr<::onnx::ModelProto> proto;
  TensorMap initializers;

  // Without those that an initializer fills.
  std::vector<Port> inputs() const;
  std::vector<Port> outputs() const;
  bool written_by_pytorch() const;
};

Model read_model(const std::filesystem::path& path);
Model parse_model(std::span<const std::byte> bytes);
Model open_model(const Source& source);

// Writes the model in inference form. `replaced` has new values for some initializers.
void write_model(const Model& model, const TensorMap& replaced, const std::filesystem::path& path);

}  // namespace onnxtrain
