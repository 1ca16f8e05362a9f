#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "onnxtrain/tensor.h"

// Ops and gradients of the user's own. A key is "domain::OpType", or "::OpType" in ONNX's domain.
// Each registration is for the whole process, and replaces any earlier one of its kind. Register
// before opening a model, since a step that has been compiled keeps what it was compiled with.
namespace onnxtrain {

/// The length of an axis, which may be a formula in the model's named axes. A compiled step serves
/// every length unless a rule asks for `value`, or makes a comparison whose answer changes.
class ONNXTRAIN_API Size {
 public:
  struct Impl;

  Size(int64_t value);  // NOLINT(*-explicit-*): numbers are sizes.
  explicit Size(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}

  int64_t value() const;
  bool is_constant() const;
  /// "batch*2 + 1"
  std::string formula() const;
  const Impl& impl() const { return *impl_; }

  Size operator+(const Size& other) const;
  Size operator-(const Size& other) const;
  Size operator*(const Size& other) const;
  /// Rounds down.
  Size operator/(const Size& other) const;
  bool operator==(const Size& other) const;
  bool operator<(const Size& other) const;

 private:
  std::shared_ptr<const Impl> impl_;
};

struct TensorType {
  DType dtype = DType::kFloat32;
  std::vector<Size> shape;
};

using CustomAttribute = std::variant<int64_t, float, std::string, std::vector<int64_t>,
                                     std::vector<float>, std::vector<std::string>, Tensor>;
using CustomAttributes = std::map<std::string, CustomAttribute>;

/// Floats of 16 bits or fewer arrive as float32. Either function refuses by throwing Error.
struct CustomOp {
  /// Fills `outputs`, from nothing but the inputs and attributes: it may be called any number of
  /// times. An input that the node leaves out is undefined. No tensor outlives the call.
  std::function<void(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                     const CustomAttributes& attributes)>
      compute;
  /// By default, each output is like the first input.
  std::function<std::vector<TensorType>(std::span<const std::optional<TensorType>> inputs,
                                        size_t output_count, const CustomAttributes& attributes)>
      output_types{};
};

/// For an op that onnxtrain does not have.
ONNXTRAIN_API void register_custom_op(const std::string& key, CustomOp op);

/// For any op. `nodes` is JSON, in which I(i), O(i) and GO(i) are the op's inputs, outputs and
/// outputs' gradients, and GI(i) is the gradient to compute for an input:
///   [["Cos", ["I(0)"], ["slope"]], ["Mul", ["GO(0)", "slope"], ["GI(0)"]]]
ONNXTRAIN_API void register_gradient_definition(const std::string& key, std::string_view nodes);

/// For any op: the positions of the inputs that get no gradient.
ONNXTRAIN_API void register_custom_stop_gradient_edges(const std::string& key,
                                                       std::set<int64_t> inputs);

/// Forgets the kernel, the gradient and the stopped edges under a key.
ONNXTRAIN_API void unregister_custom_op(const std::string& key);

/// Registers the ops of a shared library that is written to onnxtrain_c.h. It stays loaded.
ONNXTRAIN_API void register_custom_ops_library(const std::filesystem::path& path);

}  // namespace onnxtrain
