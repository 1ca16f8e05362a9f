#include "onnx/weights.h"

#include <onnx/onnx_pb.h>

#include <cmath>

#include "base/dtype.h"
#include "base/error.h"
#include "base/shape.h"
#include "onnx/provenance.h"
#include "onnx/repair.h"
#include "onnx/uses.h"
#include "onnx/walk.h"

namespace onnxtrain {
namespace {

using Role = Weight::Role;

// Exporters number the tensors that they compute themselves.
bool is_anonymous(const std::string& name) {
  return name.starts_with("onnx::") ||
         std::ranges::all_of(name, [](unsigned char c) { return std::isdigit(c); });
}

bool is_layer_weight(const Use& use) {
  static const std::set<std::string> kLayers = {
      "BatchNormalization", "Conv",   "ConvTranspose", "Gemm", "GRU", "LSTM",
      "LayerNormalization", "MatMul", "PRelu",         "RNN"};
  return use.input > 0 && kLayers.contains(use.node->op_type());
}

bool holds_infinity(const Tensor& tensor) {
  const Tensor floats = tensor.to(DType::kFloat32);
  return std::ranges::any_of(floats.values<const float>(),
                             [](float x) { return std::abs(x) > 1e30F; });
}

class WeightFinder {
 public:
  WeightFinder(Model& model, const std::string& output)
      : model_(model),
        repaired_(repair_initializers(model)),
        provenance_(model),
        uses_(find_uses(model)),
        reached_(reached_by_gradient(model, output)) {
    for (const ::onnx::NodeProto& node : model.proto->graph().node()) {
      if (node.op_type() == "MatMul") products_.insert(node.output().begin(), node.output().end());
    }
  }

  std::vector<Weight> run() {
    std::vector<Weight> weights;
    for (const ::onnx::TensorProto& proto : model_.proto->graph().initializer()) {
      const auto found = model_.initializers.find(proto.name());
      if (found != model_.initializers.end() && is_float(found->second.dtype())) {
        weights.push_back(classify(proto.name(), found->second));
      }
    }
    return weights;
  }

 private:
  Weight classify(const std::string& name, const Tensor& tensor) {
    const std::vector<Use>& uses = uses_[name];
    Weight weight{.name = name, .original_name = original_name(name, uses)};
    const auto statistic = std::ranges::find_if(uses, [](const Use& use) {
      return use.is("BatchNormalization", 3) || use.is("BatchNormalization", 4);
    });
    if (statistic != uses.end()) {
      weight.role = Role::kStatistic;
      weight.reason = "a running statistic of BatchNormalization";
      weight.layer = describe(*statistic->node);
      weight.scale = statistic->node->input(1);
    } else if (const char* reason = why_constant(name, tensor, uses)) {
      weight.role = Role::kConstant;
      weight.reason = reason;
    } else if (repaired_.contains(name)) {
      weight.reason = repaired_.at(name);
    }
    const auto is_kernel = [](const Use& use) {
      return use.is("Conv", 1) || use.is("ConvTranspose", 1);
    };
    if (tensor.rank() > 2 && std::ranges::any_of(uses, is_kernel))
      weight.storage_order = kernel_order(tensor.rank());
    return weight;
  }

  // Null for a parameter.
  const char* why_constant(const std::string& name, const Tensor& tensor,
                           const std::vector<Use>& uses) const {
    if (!reached_.contains(name)) return "no gradient reaches it from the loss";
    if (provenance_.from_dynamo() && provenance_.is_parameter(name)) return nullptr;
    if (provenance_.from_dynamo()) {
      const bool from_parameter =
          repaired_.contains(name) || !provenance_.folded_from(name).empty();
      // Folding BatchNormalization into a layer makes a bias that the module never had.
      const bool made_for_layer = std::ranges::any_of(uses, [this](const Use& use) {
        return is_layer_weight(use) && use.input == 2 &&
               provenance_.is_parameter(use.node->input(1)) &&
               use.node->op_type() != "LayerNormalization";
      });
      return from_parameter || made_for_layer ? nullptr
                                              : "the exporter does not list it as a parameter";
    }
    if (std::ranges::any_of(uses, is_layer_weight)) return nullptr;
    if (holds_infinity(tensor)) return "a mask: it holds infinite values";
    const bool named_by_module = provenance_.from_legacy_exporter() && !is_anonymous(name);
    if (tensor.size() == 1 && !named_by_module &&
        !std::ranges::any_of(uses, [this](const Use& use) { return is_bias(use); })) {
      return "a single number that is no layer's weight, such as a scale or an epsilon";
    }
    return nullptr;
  }

  bool is_bias(const Use& use) const {
    return use.node->op_type() == "Add" && use.node->input_size() == 2 &&
           products_.contains(use.node->input(1 - use.input));
  }

  std::string original_name(const std::string& name, const std::vector<Use>& uses) const {
    if (const Names sources = provenance_.folded_from(name); !sources.empty()) return sources[0];
    if (!is_anonymous(name) || uses.empty()) return "";
    const std::string module = provenance_.module_of(*uses[0].node);
    const bool bias = uses[0].input == 2 || uses[0].node->op_type() == "Add";
    return module.empty() ? "" : module + (bias ? ".bias" : ".weight");
  }

  Model& model_;
  const std::map<std::string, std::string> repaired_;
  const Provenance provenance_;
  std::unordered_map<std::string, std::vector<Use>> uses_;
  const std::set<std::string> reached_;
  std::set<std::string> products_;  // The outputs of MatMul nodes.
};

}  // namespace

std::vector<Weight> find_weights(Model& model, const std::string& output) {
  return WeightFinder(model, output).run();
}

Shape kernel_order(int rank) {
  Shape order = axis_range(2, rank);
  order.insert(order.end(), {1, 0});
  return order;
}

}  // namespace onnxtrain
