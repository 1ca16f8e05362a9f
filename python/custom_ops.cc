#include "onnxtrain/custom_ops.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "arrays.h"

namespace nb = nanobind;

namespace onnxtrain {
namespace {

// Python may keep or change what it is given, so it gets copies.
nb::object to_python(const Tensor& tensor) {
  return tensor.defined() ? to_numpy(tensor.clone()) : nb::none();
}

nb::object to_python(const std::string& bytes) {
  return nb::bytes(bytes.data(), bytes.size()).attr("decode")("utf-8", "surrogateescape");
}

nb::object to_python(const std::optional<TensorType>& type) {
  if (!type) return nb::none();
  return nb::make_tuple(name_of(type->dtype), type->shape);
}

template <class Item>
nb::object to_python(const Item& item) {
  if constexpr (std::is_arithmetic_v<Item>) {
    return nb::cast(item);
  } else {
    nb::list items;
    for (const auto& each : item) items.append(to_python(each));
    return items;
  }
}

nb::dict keywords(const CustomAttributes& attributes) {
  nb::dict named;
  for (const auto& [name, attribute] : attributes)
    named[to_python(name)] =
        std::visit([](const auto& item) { return to_python(item); }, attribute);
  return named;
}

DType dtype_called(const std::string& name) {
  for (int i = 0; i <= static_cast<int>(DType::kBool); ++i) {
    if (name_of(static_cast<DType>(i)) == name) return static_cast<DType>(i);
  }
  throw Error("its output_types gives " + name + ". Use a float, an integer or bool");
}

// The engine knows a Python op only by its number, and so holds no object that it would have to
// release as the interpreter exits.
template <class Body>
auto with_python_op(size_t number, const Body& body) {
  constexpr const char* kExited = "its kernel is in Python, which is exiting. Stop training sooner";
  if (!nb::is_alive()) throw Error(kExited);
  const nb::gil_scoped_acquire acquire;
  const nb::module_ module = nb::module_::import_("onnxtrain.custom_ops");
  const nb::object op = module.attr("_OPS").attr("get")(number);
  if (op.is_none()) throw Error(kExited);
  try {
    return body(op);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;  // Such as KeyboardInterrupt.
    throw Error(nb::cast<std::string>(module.attr("_account_of")(error.value())));
  }
}

void compute(size_t number, std::span<const Tensor> inputs, std::span<const Tensor> outputs,
             const CustomAttributes& attributes) {
  with_python_op(number, [&](const nb::object& op) {
    std::vector<Tensor> results;
    nb::list arrays;
    for (const Tensor& output : outputs)
      arrays.append(
          to_numpy(results.emplace_back(Tensor::uninitialized(output.dtype(), output.shape()))));
    op.attr("compute")(to_python(inputs), arrays, keywords(attributes));
    for (size_t i = 0; i < outputs.size(); ++i)
      std::ranges::copy(results[i].bytes(), outputs[i].data());
  });
}

std::vector<TensorType> output_types(size_t number,
                                     std::span<const std::optional<TensorType>> inputs,
                                     size_t /*output_count*/, const CustomAttributes& attributes) {
  return with_python_op(number, [&](const nb::object& op) {
    std::vector<TensorType> types;
    for (const nb::handle type : op.attr("infer")(to_python(inputs), keywords(attributes))) {
      types.push_back(
          {dtype_called(nb::cast<std::string>(type[0])), nb::cast<std::vector<Size>>(type[1])});
    }
    return types;
  });
}

template <class Operation>
void bind_both_ways(nb::class_<Size>& size, const char* name, const char* reflected) {
  size.def(name, [](const Size& a, const Size& b) { return Operation()(a, b); }, nb::is_operator());
  size.def(
      reflected, [](const Size& a, const Size& b) { return Operation()(b, a); }, nb::is_operator());
}

void bind_size(nb::module_& module) {
  nb::class_<Size> size(module, "Size");
  size.def(nb::init_implicit<int64_t>())
      .def("__index__", &Size::value)
      .def("__bool__", [](const Size& a) { return a != 0; })
      .def("__repr__", &Size::formula)
      .def("__eq__", &Size::operator==, nb::is_operator())
      .def(
          "__le__", [](const Size& a, const Size& b) { return !(b < a); }, nb::is_operator())
      .def(
          "__ge__", [](const Size& a, const Size& b) { return !(a < b); }, nb::is_operator())
      .def(
          "__mod__", [](const Size& a, const Size& b) { return a - a / b * b; }, nb::is_operator());
  bind_both_ways<std::plus<>>(size, "__add__", "__radd__");
  bind_both_ways<std::minus<>>(size, "__sub__", "__rsub__");
  bind_both_ways<std::multiplies<>>(size, "__mul__", "__rmul__");
  bind_both_ways<std::divides<>>(size, "__floordiv__", "__rfloordiv__");
  bind_both_ways<std::less<>>(size, "__lt__", "__gt__");
}

}  // namespace

void bind_custom_ops(nb::module_& module) {
  bind_size(module);
  module.def("register_custom_op", [](const std::string& key, size_t number, bool infers) {
    CustomOp op{std::bind_front(compute, number)};
    if (infers) op.output_types = std::bind_front(output_types, number);
    register_custom_op(key, std::move(op));
  });
  module.def("register_gradient_definition", register_gradient_definition);
  module.def("register_custom_stop_gradient_edges", register_custom_stop_gradient_edges);
  module.def("unregister_custom_op", unregister_custom_op);
  module.def("register_custom_ops_library", register_custom_ops_library);
}

}  // namespace onnxtrain
