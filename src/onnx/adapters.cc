#include "onnx/adapters.h"

#include <onnx/defs/attr_proto_util.h>

#include "base/dtype.h"
#include "base/error.h"
#include "onnx/initializers.h"
#include "onnx/scope.h"
#include "onnx/uses.h"

namespace onnxtrain {
namespace {

using ::onnx::NodeProto;
using Nodes = google::protobuf::RepeatedPtrField<NodeProto>;

// Writes the nodes that follow one of a layer's products.
class BranchWriter {
 public:
  BranchWriter(Model& model, Adapter& adapter, size_t index)
      : model_(model), adapter_(adapter), index_(index) {}

  Nodes run() && {
    const Product& product = adapter_.layer.products[index_];
    std::string x = product.input;
    if (product.transposes_input) x = add("Transpose", "input", {x});
    if (adapter_.dropout > 0) x = add_dropout(x);
    x = add("MatMul", "down", {x, add("Transpose", "A", {adapter_.a_name()})});
    const auto reads_input = [&](const NodeProto& node) {
      return node.input_size() > 0 && node.input(0) == product.input;
    };
    adapter_.readers.push_back(std::ranges::find_if(nodes_, reads_input)->output(0));
    // The scale costs least here, where a row has only `rank` numbers.
    x = add("Mul", "scaled", {x, add_scale(adapter_.scale * product.factor)});
    x = add("MatMul", "up", {x, add("Transpose", "B", {adapter_.b_name()})});
    add("Add", "sum", {adapter_.base_name(index_), x});
    latest().set_output(0, product.last->output(0));
    product.last->set_output(0, adapter_.base_name(index_));
    return std::move(nodes_);
  }

 private:
  NodeProto& latest() { return *nodes_.rbegin(); }

  std::string add(const char* op, const char* role, const Names& inputs) {
    NodeProto& node = *nodes_.Add();
    node.set_op_type(op);
    node.set_name(adapter_.value_name(index_, role));
    node.mutable_input()->Add(inputs.begin(), inputs.end());
    node.add_output(node.name());
    return adapter_.added.emplace_back(node.name());
  }

  // An initializer, so that a checkpoint notices another alpha as it does another frozen weight.
  std::string add_scale(double scale) {
    const std::string name = adapter_.value_name(index_, "alpha_over_rank");
    add_initializer(model_, name, Tensor({}, std::vector{scale}).to(adapter_.layer.dtype));
    return adapter_.added.emplace_back(name);
  }

  std::string add_dropout(const std::string& x) {
    constexpr int kFirstOpsetWithRateInput = 12;
    const auto rate = static_cast<float>(adapter_.dropout);
    if (opset_for(NodeProto(), opsets_of(*model_.proto)) < kFirstOpsetWithRateInput) {
      add("Dropout", "dropout", {x});
      *latest().add_attribute() = ::onnx::MakeAttribute("ratio", rate);
      return latest().output(0);
    }
    const std::string constant = add("Constant", "rate", {});
    *latest().add_attribute() = ::onnx::MakeAttribute("value_float", rate);
    return add("Dropout", "dropout", {x, constant});
  }

  Model& model_;
  Adapter& adapter_;
  size_t index_;
  Nodes nodes_;
};

void insert_after(::onnx::GraphProto& graph, std::map<const NodeProto*, Nodes>& branches) {
  Nodes nodes;
  for (NodeProto& node : *graph.mutable_node()) {
    for (::onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) insert_after(*attribute.mutable_g(), branches);
    }
    const auto branch = branches.extract(&node);
    nodes.Add(std::move(node));
    if (branch) nodes.MergeFrom(branch.mapped());
  }
  graph.mutable_node()->Swap(&nodes);
}

// matrix + scale * left x right
Tensor plus_product(const Tensor& matrix, const Tensor& left, const Tensor& right, double scale) {
  Tensor sum = matrix.to(left.dtype()).unshared();
  const int64_t rank = right.shape()[0];
  const int64_t columns = right.shape()[1];
  visit_float(sum.dtype(), [&]<class T>(T) {
    std::vector<T> change(columns);
    for (int64_t row = 0; row < left.shape()[0]; ++row) {
      std::ranges::fill(change, T{0});
      for (int64_t k = 0; k < rank; ++k) {
        const T factor = left.values<T>()[row * rank + k];
        const T* terms = &right.values<T>()[k * columns];
        for (int64_t i = 0; i < columns; ++i) change[i] += factor * terms[i];
      }
      T* target = &sum.values<T>()[row * columns];
      for (int64_t i = 0; i < columns; ++i) target[i] += static_cast<T>(scale) * change[i];
    }
  });
  return sum;
}

class Merger {
 public:
  Merger(Model& model, TensorMap& weights) : model_(model), weights_(weights), links_(model) {
    for (const Port& port : model.outputs()) outputs_.insert(port.name);
  }

  void merge(const Adapter& adapter) {
    const bool in_place = has_matrix_to_itself(adapter);
    for (size_t i = 0; i < adapter.layer.products.size(); ++i) {
      const Product& product = adapter.layer.products[i];
      NodeProto& node = *links_.maker(adapter.base_name(i));
      if (!in_place) {
        node.set_input(1, add_merged_copy(adapter, product));
        spare_.insert(product.path.begin(), product.path.end());
      } else if (merged_.insert(product.path.back()).second) {
        weights_[product.path.back()] = merged_matrix(adapter, product);
      }
      NodeProto& sum = *links_.uses(adapter.base_name(i))[0].node;
      node.set_output(0, sum.output(0));
      sum.set_output(0, sum.name());
    }
    spare_.insert(adapter.added.begin(), adapter.added.end());
  }

  void finish() { remove_unread(model_, spare_); }

 private:
  bool has_matrix_to_itself(const Adapter& adapter) const {
    std::set<std::string> paths;
    std::set<const NodeProto*> products;
    for (size_t i = 0; i < adapter.layer.products.size(); ++i) {
      paths.insert(adapter.layer.products[i].path.begin(), adapter.layer.products[i].path.end());
      products.insert(links_.maker(adapter.base_name(i)));
    }
    const auto is_own = [&](const Use& use) {
      return products.contains(use.node)
                 ? use.input == 1
                 : use.node->output_size() == 1 && paths.contains(use.node->output(0));
    };
    return std::ranges::all_of(paths, [&](const std::string& name) {
      return !outputs_.contains(name) && std::ranges::all_of(links_.uses(name), is_own);
    });
  }

  // In the initializer's layout.
  Tensor merged_matrix(const Adapter& adapter, const Product& product) const {
    const std::string& name = product.path.back();
    const Tensor& matrix = (weights_.contains(name) ? weights_ : model_.initializers).at(name);
    const Tensor& a = weights_.at(adapter.a_name());
    const Tensor& b = weights_.at(adapter.b_name());
    return product.stored_transposed
               ? plus_product(matrix, b, a, adapter.scale)
               : plus_product(matrix, a.permuted({1, 0}), b.permuted({1, 0}), adapter.scale);
  }

  // The other readers of the matrix, such as a tied embedding, must not see the adapter.
  std::string add_merged_copy(const Adapter& adapter, const Product& product) {
    std::string name =
        text("{}.merged_weight{}", adapter.layer.module, product.read_transposed ? "" : "_t");
    if (!merged_.insert(name).second) return name;
    Tensor matrix = merged_matrix(adapter, product);
    if (product.read_transposed != product.stored_transposed) matrix = matrix.permuted({1, 0});
    add_initializer(model_, name, matrix.to(adapter.layer.dtype));
    weights_[name] = matrix;
    return name;
  }

  Model& model_;
  TensorMap& weights_;
  const Links links_;
  std::set<std::string> outputs_, merged_, spare_;
};

}  // namespace

std::string Adapter::value_name(size_t product, std::string_view role) const {
  return text("{}.lora{}/{}", layer.module, product == 0 ? "" : text("_{}", product), role);
}

void insert_adapters(Model& model, std::vector<Adapter>& adapters) {
  std::map<const NodeProto*, Nodes> branches;
  for (Adapter& adapter : adapters) {
    adapter.added = {adapter.a_name(), adapter.b_name()};
    for (size_t i = 0; i < adapter.layer.products.size(); ++i) {
      Nodes branch = BranchWriter(model, adapter, i).run();
      branches[std::exchange(adapter.layer.products[i].last, nullptr)] = std::move(branch);
    }
  }
  insert_after(*model.proto->mutable_graph(), branches);
}

Model with_adapters_merged(const Model& adapted, const std::vector<Adapter>& adapters,
                           TensorMap& weights) {
  const auto is_kept = [](const Adapter& adapter) { return adapter.layer.is_quantized; };
  Model model = adapted;
  if (std::ranges::all_of(adapters, is_kept)) return model;
  model.proto = std::make_shared<::onnx::ModelProto>(*adapted.proto);
  Merger merger(model, weights);
  for (const Adapter& adapter : adapters) {
    if (!is_kept(adapter)) merger.merge(adapter);
  }
  merger.finish();
  return model;
}

}  // namespace onnxtrain
