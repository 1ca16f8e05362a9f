#include "onnx/node.h"

#include <fmt/ranges.h>
#include <onnx/onnx_pb.h>

#include "base/dtype.h"
#include "base/error.h"
#include "ir/constants.h"
#include "onnx/narrow_types.h"
#include "onnx/scope.h"
#include "onnx/tensors.h"

namespace onnxtrain {
namespace {

std::map<std::string_view, LoweringRule, std::less<>>& mutable_rules() {
  static std::map<std::string_view, LoweringRule, std::less<>> rules;
  return rules;
}

}  // namespace

bool add_lowerings(std::initializer_list<LoweringRule> rules) {
  for (const LoweringRule& rule : rules) mutable_rules().emplace(rule.op, rule);
  return true;
}

const std::map<std::string_view, LoweringRule, std::less<>>& lowering_rules() {
  return mutable_rules();
}

Traced Traced::sequence_of(Values items) {
  Traced traced;
  traced.sequence = std::move(items);
  return traced;
}

DType working_dtype(DType stored) { return is_half(stored) ? DType::kFloat32 : stored; }

Dims require_sizes(Value value) {
  if (std::optional<Dims> known = known_sizes(value)) return *std::move(known);
  const Tensor numbers = compute_known(value).to(DType::kInt64);
  const std::span<const int64_t> elements = numbers.values<const int64_t>();
  return {elements.begin(), elements.end()};
}

int OnnxNode::opset() const { return opset_for(proto_, scope_.opsets); }

Tracing& OnnxNode::tracing() const { return scope_.tracing; }

const Model& OnnxNode::model() const { return scope_.model; }

int64_t OnnxNode::random_stream() const { return scope_.next_stream(proto_.output(0)); }

const Traced& OnnxNode::traced(int index) const {
  if (index >= input_count()) fail("input {} is missing", index);
  return inputs_[index];
}

Value OnnxNode::input(int index) const {
  if (!traced(index).tensor) fail("input {} must be a tensor", index);
  return inputs_[index].tensor;
}

Values OnnxNode::inputs() const {
  Values values;
  for (int i = 0; i < std::max(input_count(), 1); ++i) values.push_back(input(i));
  return values;
}

int OnnxNode::element_type(int index) const {
  const int narrow = traced(index).narrow_type;
  return narrow != 0 ? narrow : onnx_number(input(index).dtype());
}

const Values& OnnxNode::sequence(int index) const {
  const std::optional<Values>& items = traced(index).sequence;
  if (!items) fail("input {} must be a sequence", index);
  return *items;
}

Dims OnnxNode::sizes_input(int index) const { return require_sizes(input(index)); }

std::vector<double> OnnxNode::floats_input(int index) const {
  const Tensor numbers = compute_known(input(index)).to(DType::kFloat64);
  const std::span<const double> elements = numbers.values<const double>();
  return {elements.begin(), elements.end()};
}

std::optional<Dims> OnnxNode::list(std::string_view attribute, int index) const {
  if (has(attribute)) return to_dims(ints(attribute));
  return has_input(index) ? std::optional(sizes_input(index)) : std::nullopt;
}

int OnnxNode::output_count() const { return proto_.output_size(); }

bool OnnxNode::wants_output(int index) const {
  return index < output_count() && !proto_.output(index).empty();
}

const ::onnx::AttributeProto* OnnxNode::find(std::string_view attribute) const {
  for (const ::onnx::AttributeProto& candidate : proto_.attribute()) {
    if (candidate.name() != attribute) continue;
    found_.push_back(&candidate);
    return candidate.ref_attr_name().empty() ? &candidate
                                             : scope_.resolve(candidate.ref_attr_name());
  }
  return nullptr;
}

bool OnnxNode::has_looked_for(const std::string& attribute) const {
  return std::ranges::count(found_, attribute, &::onnx::AttributeProto::name) > 0;
}

const ::onnx::AttributeProto& OnnxNode::require(std::string_view attribute) const {
  const ::onnx::AttributeProto* found = find(attribute);
  if (found == nullptr) fail("attribute '{}' is missing", attribute);
  return *found;
}

int64_t OnnxNode::integer(std::string_view attribute, std::optional<int64_t> fallback) const {
  return fallback && !has(attribute) ? *fallback : require(attribute).i();
}

double OnnxNode::real(std::string_view attribute, std::optional<double> fallback) const {
  return fallback && !has(attribute) ? *fallback : require(attribute).f();
}

std::string OnnxNode::string(std::string_view attribute,
                             std::optional<std::string> fallback) const {
  return fallback && !has(attribute) ? *std::move(fallback) : require(attribute).s();
}

std::string OnnxNode::choice(std::string_view attribute, const Names& choices) const {
  std::string chosen = string(attribute, choices[0]);
  if (std::ranges::count(choices, chosen) == 0) {
    fail("{} is '{}', but must be one of {}", attribute, chosen, fmt::join(choices, ", "));
  }
  return chosen;
}

Shape OnnxNode::ints(std::string_view attribute, std::optional<Shape> fallback) const {
  if (fallback && !has(attribute)) return *std::move(fallback);
  const auto& numbers = require(attribute).ints();
  return {numbers.begin(), numbers.end()};
}

std::vector<double> OnnxNode::reals(std::string_view attribute) const {
  if (!has(attribute)) return {};
  const auto& numbers = require(attribute).floats();
  return {numbers.begin(), numbers.end()};
}

Names OnnxNode::strings(std::string_view attribute) const {
  if (!has(attribute)) return {};
  const auto& words = require(attribute).strings();
  return {words.begin(), words.end()};
}

Traced OnnxNode::tensor(std::string_view attribute) const {
  return constant_from(graph(), require(attribute).t());
}

Results OnnxNode::call(std::string_view attribute, const Results& arguments) const {
  return scope_.call(require(attribute).g(), arguments);
}

}  // namespace onnxtrain
