#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "onnx/lower.h"

namespace onnxtrain {

class Scope;

// An ONNX node as its lowering rule sees it. Floats of 16 bits or fewer arrive as float32.
class OnnxNode {
 public:
  OnnxNode(const ::onnx::NodeProto& proto, Scope& scope, Results inputs)
      : proto_(proto), scope_(scope), inputs_(std::move(inputs)) {}

  // The same node on other inputs, to share the rule of a related op.
  OnnxNode with_inputs(Results inputs) const { return {proto_, scope_, std::move(inputs)}; }

  int opset() const;
  Tracing& tracing() const;
  Graph& graph() const { return tracing().graph; }
  const Model& model() const;
  // A number for this use of this node, the same in every trace, to key its random numbers.
  int64_t random_stream() const;

  int input_count() const { return static_cast<int>(inputs_.size()); }
  bool has_input(int index) const { return index < input_count() && inputs_[index].present(); }
  const Traced& traced(int index) const;
  Value input(int index) const;
  Value optional_input(int index) const { return has_input(index) ? input(index) : Value(); }
  Values inputs() const;
  // ONNX's number for an input's type as the file has it.
  int element_type(int index) const;
  const Values& sequence(int index) const;

  // Inputs that set shapes, and so must be known while tracing. No gradient reaches them.
  Dims sizes_input(int index) const;
  Shape ints_input(int index) const { return pin(sizes_input(index)); }
  std::vector<double> floats_input(int index) const;
  // For a list that was an attribute until some opset, and is an input since.
  std::optional<Dims> list(std::string_view attribute, int index) const;

  int output_count() const;
  bool wants_output(int index) const;

  bool has(std::string_view attribute) const { return find(attribute) != nullptr; }
  // Without a fallback, the attribute is required.
  int64_t integer(std::string_view attribute, std::optional<int64_t> fallback = {}) const;
  bool flag(std::string_view attribute, bool fallback = false) const {
    return integer(attribute, int64_t{fallback}) != 0;
  }
  double real(std::string_view attribute, std::optional<double> fallback = {}) const;
  std::string string(std::string_view attribute, std::optional<std::string> fallback = {}) const;
  // A string that must be one of `choices`. The first is the default.
  std::string choice(std::string_view attribute, const Names& choices) const;
  Shape ints(std::string_view attribute, std::optional<Shape> fallback = {}) const;
  std::vector<double> reals(std::string_view attribute) const;
  Names strings(std::string_view attribute) const;
  Traced tensor(std::string_view attribute) const;

  // Traces a graph attribute on these inputs.
  Results call(std::string_view attribute, const Results& arguments) const;

  // Null if absent. It follows references to the attributes of an enclosing function.
  const ::onnx::AttributeProto* find(std::string_view attribute) const;

  // Accepts an attribute that has no bearing on the result.
  void ignore(std::string_view attribute) const { find(attribute); }
  bool has_looked_for(const std::string& attribute) const;

 private:
  const ::onnx::AttributeProto& require(std::string_view attribute) const;

  const ::onnx::NodeProto& proto_;
  Scope& scope_;
  Results inputs_;
  mutable std::vector<const ::onnx::AttributeProto*> found_;
};

// The type that values of `stored` are computed in.
DType working_dtype(DType stored);

// Sizes from a value that is known while tracing.
Dims require_sizes(Value value);

struct LoweringRule {
  std::string_view op;  // Prefixed with its domain, unless that is ONNX's own.
  Results (*lower)(const OnnxNode& node);
};

// Adds rules to the table. Call it to initialise a constant at namespace scope.
bool add_lowerings(std::initializer_list<LoweringRule> rules);
const std::map<std::string_view, LoweringRule, std::less<>>& lowering_rules();

}  // namespace onnxtrain
