#include "ort/backward_check.h"

#include <onnx/onnx_pb.h>

#include <deque>

#include "base/error.h"
#include "onnx/uses.h"
#include "onnx/walk.h"

// A file calls the gradient of a value `<name>_grad`, though its optimizer drops some. Each that is
// there must be computed from those of the nearest values that it feeds.
namespace onnxtrain {
namespace {

std::string gradient_name(const std::string& name) { return name + "_grad"; }

// Visits names nearest first. `expand` gives a name's neighbours, or nothing to end the search.
template <class Expand>
bool search(const std::string& start, const Expand& expand) {
  std::set<std::string> seen{start};
  for (std::deque<std::string> pending{start}; !pending.empty(); pending.pop_front()) {
    const std::optional<Names> next = expand(pending.front());
    if (!next) return true;
    for (const std::string& name : *next) {
      if (seen.insert(name).second) pending.push_back(name);
    }
  }
  return false;
}

class Checker {
 public:
  Checker(Model& model, const std::string& loss, const Names& stops)
      : model_(model),
        loss_(loss),
        links_(model),
        reached_(reached_by_gradient(model, loss)),
        stops_(stops.begin(), stops.end()) {}

  void run() const {
    check_seed();
    for (const std::string& name : reached_) {
      if (has_gradient(name) && name != loss_) check_value(name);
    }
  }

 private:
  bool has_gradient(const std::string& name) const {
    const std::string gradient = gradient_name(name);
    return !links_.uses(gradient).empty() &&
           (links_.maker(gradient) != nullptr || model_.initializers.contains(gradient));
  }

  [[noreturn]] void refuse(const std::string& finding, const std::string& remedy) const {
    fail(
        "the backward pass in {} was changed by hand: {}. The gradients are derived again from the "
        "forward pass, which would undo that. {}",
        model_.label, finding, remedy);
  }

  void check_seed() const {
    const auto seed = model_.initializers.find(gradient_name(loss_));
    for (int64_t i = 0; seed != model_.initializers.end() && i < seed->second.size(); ++i) {
      if (seed->second.item(i) != 1)
        refuse(text("it starts from {} and not from 1", seed->second.item(i)),
               "Scale the loss instead");
    }
  }

  // The values that `name` feeds along edges that carry a gradient.
  Names fed_by(const std::string& name) const {
    Names outputs;
    if (stops_.contains(name)) return outputs;
    for (const Use& use : links_.uses(name)) {
      if (!passes_gradient(*use.node, use.input)) continue;
      std::ranges::copy_if(use.node->output(), std::back_inserter(outputs),
                           [&](const std::string& output) { return reached_.contains(output); });
    }
    return outputs;
  }

  bool is_computed_from(const std::string& name, const std::string& source) const {
    return search(name, [&](const std::string& current) -> std::optional<Names> {
      if (current == source) return std::nullopt;
      const ::onnx::NodeProto* node = links_.maker(current);
      const bool reads_values = node != nullptr && !reached_.contains(current) &&
                                node->op_type() != "Shape" && node->op_type() != "Size";
      return reads_values ? names_read(*node) : Names();
    });
  }

  void check_value(const std::string& name) const {
    search(name, [&](const std::string& later) -> std::optional<Names> {
      if (later == name || !has_gradient(later)) return fed_by(later);
      if (!is_computed_from(gradient_name(name), gradient_name(later))) {
        refuse(text("'{}' feeds '{}', but its gradient does not come from there", name, later),
               "Name the values where the gradient should stop in stop_gradient=");
      }
      return Names();
    });
  }

  const Model& model_;
  const std::string& loss_;
  Links links_;
  std::set<std::string> reached_;
  std::set<std::string> stops_;
};

}  // namespace

void check_backward_pass(Model& model, const std::string& loss, const Names& stop_gradient) {
  Checker(model, loss, stop_gradient).run();
}

}  // namespace onnxtrain
