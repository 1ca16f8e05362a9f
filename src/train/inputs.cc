#include "train/inputs.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "onnx/node.h"
#include "ops/elementwise.h"
#include "train/setup.h"

namespace onnxtrain {
namespace {

constexpr std::array<const char*, 5> kTargetNames = {"target", "labels", "label", "y", "targets"};

Tensor take(NamedTensors& tensors, const std::string& name) {
  const auto found = tensors.extract(name);
  if (found && !found.mapped().defined())
    fail("the array '{}' holds text or objects. Save it as numbers", name);
  return found ? found.mapped() : Tensor();
}

Names names_of(const NamedTensors& tensors) {
  Names names;
  for (const auto& [name, tensor] : tensors) names.push_back(name);
  return names;
}

// Floats where the model wants integers usually mean that arguments are swapped.
bool type_fits(const Port& port, const Tensor& tensor) {
  return !is_float(tensor.dtype()) || is_float(*port.dtype);
}

bool shape_fits(const Port& port, const Tensor& tensor, int first_axis) {
  if (!port.shape) return true;
  if (std::ssize(*port.shape) != tensor.rank()) return false;
  for (int axis = first_axis; axis < tensor.rank(); ++axis) {
    const int64_t size = (*port.shape)[axis].size;
    if (size >= 0 && size != tensor.shape()[axis]) return false;
  }
  return true;
}

std::string type_text(const Tensor& tensor) {
  return text("{}{}", name_of(tensor.dtype()), to_string(tensor.shape()));
}

void check_fit(const Port& port, const Tensor& tensor) {
  if (type_fits(port, tensor) && shape_fits(port, tensor, 0)) return;
  const char* remedy = !type_fits(port, tensor)
                           ? "Give it integers, and check the order of the arguments"
                       : shape_fits(port, tensor, 1)
                           ? "Use that batch size, or export the model with a dynamic batch axis"
                           : "Reshape or transpose the array to match";
  fail("input '{}' takes {}, but was given {}. {}", port.name, port.type_text(), type_text(tensor),
       remedy);
}

// Axes of one name and one size are one axis.
class AxisNames {
 public:
  explicit AxisNames(Axes& axes) : axes_(axes) {}

  Dim named(const std::string& name, int64_t size) {
    if (size == 0) return 0;
    const auto found = std::ranges::find_if(
        known_, [&](const auto& axis) { return axis.first == name && axis.second.hint() == size; });
    return found != known_.end() ? found->second
                                 : known_.emplace_back(name, axes_.add(name, size)).second;
  }

 private:
  Axes& axes_;
  std::vector<std::pair<std::string, Dim>> known_;
};

}  // namespace

Inputs::Inputs(const Setup& setup, bool has_target)
    : ports_(setup.inputs), has_target_(has_target) {
  for (const Port& port : setup.model.inputs()) all_names_.push_back(port.name);
  for (const Port& port : ports_) {
    if (!port.dtype)
      fail("input '{}' of {} is not a numeric tensor. Export the model without it", port.name,
           setup.model.label);
  }
}

std::string Inputs::expected() const {
  Names parts;
  for (const Port& port : ports_) parts.push_back(text("'{}' {}", port.name, port.type_text()));
  if (has_target_) parts.emplace_back("the target");
  return join(parts);
}

std::string Inputs::describe(size_t index) const {
  return index < ports_.size() ? text("input '{}'", ports_[index].name) : "the target";
}

std::vector<Tensor> Inputs::in_order(const Arrays& arrays) const {
  const size_t count = ports_.size() + size_t{has_target_};
  std::vector<Tensor> data = arrays.ordered;
  if (data.size() == all_names_.size() + size_t{has_target_} && data.size() > count) {
    for (size_t i = 0; i < ports_.size(); ++i)
      data[i] = data[std::ranges::find(all_names_, ports_[i].name) - all_names_.begin()];
    data.erase(data.begin() + std::ssize(ports_), data.begin() + std::ssize(all_names_));
  }
  if (data.size() > count)
    fail("{} arrays were given, but the model and loss take {}: {}", data.size(), count,
         expected());
  data.resize(count);
  return data;
}

std::vector<Tensor> Inputs::arrange(const Arrays& arrays, bool is_data_set) const {
  std::vector<Tensor> data = in_order(arrays);
  NamedTensors spare = arrays.named;
  const auto fill = [&](size_t index, const std::string& name) {
    if (!spare.contains(name)) return;
    if (data[index].defined()) fail("{} was given twice, once as '{}'", describe(index), name);
    data[index] = take(spare, name);
  };
  for (size_t i = 0; i < ports_.size(); ++i) fill(i, ports_[i].name);
  for (size_t i = 0; i < all_names_.size() && !spare.empty(); ++i) spare.erase(all_names_[i]);
  for (size_t i = 0; has_target_ && i < kTargetNames.size() && !spare.empty(); ++i)
    fill(ports_.size(), kTargetNames[i]);
  if (is_data_set) match_by_shape(data, spare);

  if (!is_data_set && !spare.empty())
    fail("the model has no input {}. It takes {}", quoted_names(names_of(spare)), expected());
  for (size_t i = 0; i < data.size(); ++i) {
    if (data[i].defined()) continue;
    fail("{} is missing{}. The model and loss take {}", describe(i),
         spare.empty() ? ""
                       : text(", or cannot be told among {}. Name the arrays as the model does, "
                              "and the target 'target'",
                              quoted_names(names_of(spare))),
         expected());
  }
  return data;
}

void Inputs::match_by_shape(std::vector<Tensor>& data, NamedTensors& spare) const {
  const auto only = [&](const auto& suits) {
    Names found;
    for (const auto& [name, tensor] : spare) {
      if (tensor.defined() && suits(tensor)) found.push_back(name);
    }
    return found.size() == 1 ? take(spare, found[0]) : Tensor();
  };
  for (size_t i = 0; i < ports_.size(); ++i) {
    if (data[i].defined()) continue;
    data[i] = only([&](const Tensor& tensor) {
      return type_fits(ports_[i], tensor) && shape_fits(ports_[i], tensor, 1);
    });
  }
  // The last array left for the last place left is taken whatever its shape, for a better message.
  if (std::ranges::count(data, false, &Tensor::defined) == 1) {
    *std::ranges::find(data, false, &Tensor::defined) = only([](const Tensor&) { return true; });
  }
}

void Inputs::check_ranges(std::span<const Tensor> data) const {
  for (size_t i = 0; i < ports_.size(); ++i) {
    const DType given = data[i].dtype();
    const DType wanted = *ports_[i].dtype;
    const bool widens =
        size_of(wanted) > size_of(given) && (is_unsigned(given) || !is_unsigned(wanted));
    if (given == wanted || widens || !is_integer(given) || !is_integer(wanted)) continue;
    if (!std::ranges::equal(data[i].to(wanted).to(DType::kFloat64).bytes(),
                            data[i].to(DType::kFloat64).bytes())) {
      fail("{} holds a value that does not fit the model's {}", describe(i), name_of(wanted));
    }
  }
}

Values Inputs::declare(Graph& graph, std::span<const Tensor> data) const {
  if (has_target_ && data.back().size() == 0)
    fail("the target is empty. Give the batch at least one row");
  AxisNames axes(*graph.axes());
  for (size_t i = 0; i < data.size(); ++i) {
    const Port* port = i < ports_.size() ? &ports_[i] : nullptr;
    const std::string name = port != nullptr ? port->name : "target";
    if (port != nullptr) check_fit(*port, data[i]);
    Dims shape;
    for (int axis = 0; axis < data[i].rank(); ++axis) {
      const Port::Axis declared =
          port != nullptr && port->shape ? (*port->shape)[axis] : Port::Axis();
      const std::string axis_name =
          declared.name.empty() ? text("{}.{}", name, axis) : declared.name;
      shape.push_back(declared.size >= 0 ? declared.size
                                         : axes.named(axis_name, data[i].shape()[axis]));
    }
    graph.add_input(name, {data[i].dtype(), shape});
  }
  Values values = graph.inputs();
  for (size_t i = 0; i < ports_.size(); ++i)
    values[i] = ops::cast(values[i], working_dtype(*ports_[i].dtype));
  if (has_target_) values.back() = ops::cast(values.back(), working_dtype(values.back().dtype()));
  return values;
}

std::string Inputs::disagreement(std::span<const Tensor> data) const {
  std::map<std::string, std::pair<size_t, int64_t>> first_seen;
  for (size_t i = 0; i < ports_.size(); ++i) {
    if (!ports_[i].shape || !shape_fits(ports_[i], data[i], 0)) continue;
    for (int axis = 0; axis < data[i].rank(); ++axis) {
      const std::string& name = (*ports_[i].shape)[axis].name;
      const auto [other, size] =
          first_seen.try_emplace(name, i, data[i].shape()[axis]).first->second;
      if (!name.empty() && size != data[i].shape()[axis]) {
        return text("axis '{}' is {} in {} but {} in {}, and so ", name, size, describe(other),
                    data[i].shape()[axis], describe(i));
      }
    }
  }
  return "";
}

}  // namespace onnxtrain
