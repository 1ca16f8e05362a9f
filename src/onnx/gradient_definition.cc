#include "onnx/gradient_definition.h"

#include <onnx/onnx_pb.h>

#include <charconv>
#include <nlohmann/json.hpp>
#include <set>

#include "base/dtype.h"
#include "base/error.h"
#include "onnx/tensors.h"

namespace onnxtrain {
namespace {

using Json = nlohmann::json;
using Proto = ::onnx::AttributeProto;

struct AttributeDefinition {
  std::string name, dtype;
  Json value;
  bool is_tensor = false;
};

struct NodeDefinition {
  std::string op_type, domain;
  Names inputs, outputs;
  std::vector<AttributeDefinition> attributes;
};

// The 2 in "GO(2)", if `function` is "GO".
std::optional<size_t> index_in(std::string_view name, std::string_view function) {
  if (!name.starts_with(text("{}(", function)) || !name.ends_with(')')) return std::nullopt;
  size_t index = 0;
  const auto [end, error] = std::from_chars(&name[function.size() + 1], &name.back(), index);
  return error == std::errc() && end == &name.back() ? std::optional(index) : std::nullopt;
}

// From "IElemType(0)" or "OElemType(0)".
std::optional<int> named_type(std::string_view word,
                              const GradientDefinition::ElementTypes& types) {
  const bool of_input = word.starts_with('I');
  const std::optional<size_t> index = index_in(word, of_input ? "IElemType" : "OElemType");
  if (!index) return std::nullopt;
  const std::vector<int>& numbers = of_input ? types.inputs : types.outputs;
  if (*index >= numbers.size() || numbers[*index] == 0) fail("the node has no {}", word);
  return numbers[*index];
}

// Nothing unless it is a numeric type by a fixed name.
std::optional<DType> dtype_called(const std::string& name) {
  if (name == "int") return DType::kInt64;
  if (name == "float") return DType::kFloat32;
  if (name == "double") return DType::kFloat64;
  for (int i = 0; i < kDTypeCount; ++i) {
    if (name_of(static_cast<DType>(i)) == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

Json as_list(const Json& value) { return value.is_array() ? value : Json::array({value}); }

void set_numbers(const AttributeDefinition& given, DType dtype, Proto& proto) {
  std::vector<int64_t> ints;
  std::vector<double> floats;
  for (const Json& item : as_list(given.value)) {
    const Json number = item.is_boolean() ? Json(int{item.get<bool>()}) : item;
    is_float(dtype) ? floats.push_back(number) : ints.push_back(number);
  }
  const bool is_list = given.value.is_array();
  if (given.is_tensor) {
    const Shape shape = is_list ? Shape{std::ssize(given.value)} : Shape();
    const Tensor tensor = (is_float(dtype) ? Tensor(shape, floats) : Tensor(shape, ints)).to(dtype);
    proto.set_type(Proto::TENSOR);
    proto.mutable_t()->set_data_type(onnx_number(dtype));
    proto.mutable_t()->mutable_dims()->Assign(shape.begin(), shape.end());
    proto.mutable_t()->set_raw_data(tensor.data(), tensor.byte_size());
  } else if (is_list) {
    proto.set_type(is_float(dtype) ? Proto::FLOATS : Proto::INTS);
    proto.mutable_floats()->Assign(floats.begin(), floats.end());
    proto.mutable_ints()->Assign(ints.begin(), ints.end());
  } else {
    proto.set_type(is_float(dtype) ? Proto::FLOAT : Proto::INT);
    is_float(dtype) ? proto.set_f(static_cast<float>(floats[0])) : proto.set_i(ints[0]);
  }
}

// Nothing if it stands for an attribute that the forward node leaves out.
std::optional<Proto> instantiated(const AttributeDefinition& given,
                                  const ::onnx::NodeProto& forward,
                                  const GradientDefinition::ElementTypes& types) {
  Proto proto;
  if (given.dtype == "attribute") {
    const auto found =
        std::ranges::find(forward.attribute(), given.value.get<std::string>(), &Proto::name);
    if (found == forward.attribute().end()) return std::nullopt;
    proto = *found;
  } else if (given.dtype == "string") {
    proto.set_type(given.value.is_array() ? Proto::STRINGS : Proto::STRING);
    for (const Json& item : as_list(given.value))
      *(given.value.is_array() ? proto.add_strings() : proto.mutable_s()) = item;
  } else if (given.value.is_string()) {
    proto.set_type(Proto::INT);
    proto.set_i(*named_type(given.value.get<std::string>(), types));
  } else {
    const std::optional<int> number = named_type(given.dtype, types);
    set_numbers(given, number ? require_dtype(*number) : *dtype_called(given.dtype), proto);
  }
  proto.set_name(given.name);
  return proto;
}

bool names_a_type(std::string_view word) {
  return index_in(word, "IElemType") || index_in(word, "OElemType");
}

AttributeDefinition parse_attribute(const std::string& name, const Json& fields) {
  AttributeDefinition given{name, fields.at("dtype"), fields.at("value"),
                            fields.value("is_tensor", false)};
  const Json items = as_list(given.value);
  const bool is_text = given.dtype == "string" || given.dtype == "attribute";
  if (!is_text && !dtype_called(given.dtype) && !names_a_type(given.dtype)) {
    fail(
        "its attribute '{}' has the dtype '{}'. Use int, float, bool, string, attribute, "
        "IElemType(i) or OElemType(i)",
        name, given.dtype);
  }
  const bool is_word = given.value.is_string();
  const auto is_number = [](const Json& item) { return item.is_number() || item.is_boolean(); };
  const bool fits = given.dtype == "attribute" ? is_word
                    : is_text
                        ? std::all_of(items.begin(), items.end(), std::mem_fn(&Json::is_string))
                    : is_word ? names_a_type(given.value.get<std::string>())
                              : std::all_of(items.begin(), items.end(), is_number);
  if (!fits)
    fail("its attribute '{}' is {}, not of dtype {}", name, given.value.dump(), given.dtype);
  return given;
}

NodeDefinition parse_node(const Json& fields) {
  const Json op = as_list(fields.at(0));
  NodeDefinition node{op.at(0), op.size() > 1 ? op.at(1) : "", fields.at(1), fields.at(2)};
  if (fields.size() > 3) {
    for (const auto& [name, attribute] : fields.at(3).get<std::map<std::string, Json>>())
      node.attributes.push_back(parse_attribute(name, attribute));
  }
  static const std::set<std::string> kRandom = {"Bernoulli", "Dropout", "Multinomial"};
  if (node.domain.empty() && (kRandom.contains(node.op_type) || node.op_type.starts_with("Random")))
    fail("{} draws random numbers. Draw them in the model, and pass them to the op", node.op_type);
  return node;
}

bool is_given(const std::string& name) {
  return name.empty() || index_in(name, "I") || index_in(name, "O") || index_in(name, "GO");
}

void check_names(const NodeDefinition& node, std::set<std::string>& made) {
  for (const std::string& name : node.inputs) {
    if (!is_given(name) && !made.contains(name))
      fail("it reads '{}', which is not I(i), O(i), GO(i) or an earlier node's output", name);
  }
  if (node.outputs.empty()) fail("it has no output");
  for (const std::string& name : node.outputs) {
    if (!name.empty() && (is_given(name) || !made.insert(name).second))
      fail("its output '{}' has a value already. Choose another name", name);
  }
}

}  // namespace

struct GradientDefinition::Nodes {
  std::vector<NodeDefinition> items;
};

GradientDefinition::GradientDefinition(const std::string& key, std::string_view json) {
  const Json list = Json::parse(json, nullptr, /*allow_exceptions=*/false);
  if (!list.is_array())
    fail("the gradient definition of '{}' is not a list of nodes in valid JSON", key);
  Nodes nodes;
  std::set<std::string> made;
  for (size_t i = 0; i < list.size(); ++i) {
    try {
      check_names(nodes.items.emplace_back(parse_node(list[i])), made);
    } catch (const Error& error) {
      fail("node {} in the gradient definition of '{}': {}", i, key, error.what());
    } catch (const Json::exception&) {
      fail(
          "node {} in the gradient definition of '{}' is {}. Write (op, inputs, outputs), and any "
          "attributes after them as {{name: {{'value': ..., 'dtype': ...}}}}",
          i, key, list[i].dump());
    }
  }
  if (std::ranges::none_of(made, [](const auto& name) { return index_in(name, "GI").has_value(); }))
    fail("the gradient definition of '{}' computes no gradient. Name an output GI(0)", key);
  nodes_ = std::make_shared<const Nodes>(std::move(nodes));
}

void GradientDefinition::instantiate(const ::onnx::NodeProto& forward, const ElementTypes& types,
                                     ::onnx::GraphProto& graph) const {
  for (const NodeDefinition& given : nodes_->items) {
    ::onnx::NodeProto& node = *graph.add_node();
    node.set_name(text("{}/gradient/{}",
                       forward.name().empty() ? forward.op_type() : forward.name(),
                       graph.node_size() - 1));
    node.set_op_type(given.op_type);
    node.set_domain(given.domain);
    node.mutable_input()->Assign(given.inputs.begin(), given.inputs.end());
    node.mutable_output()->Assign(given.outputs.begin(), given.outputs.end());
    for (const AttributeDefinition& attribute : given.attributes) {
      if (std::optional<Proto> proto = instantiated(attribute, forward, types))
        *node.add_attribute() = *std::move(proto);
    }
  }
}

}  // namespace onnxtrain
