// Loads custom ops that are written to the C ABI of onnxtrain_c.h.
#include <dlfcn.h>

#include <deque>

#include "base/error.h"
#include "onnx/custom_registry.h"
#include "onnx/gradient_definition.h"
#include "onnx/tensors.h"
#include "onnxtrain/onnxtrain_c.h"

namespace onnxtrain {
namespace {

using Function = const char* (*)(const OnnxtrainCall*);

OnnxtrainOperand operand_of(DType dtype, const Shape& shape, void* data) {
  if (shape.size() > ONNXTRAIN_CUSTOM_OP_MAX_RANK) {
    fail("it has a tensor of {} axes, and an op in a library takes at most {}. Reshape it first",
         shape.size(), ONNXTRAIN_CUSTOM_OP_MAX_RANK);
  }
  OnnxtrainOperand operand{onnx_number(dtype), static_cast<int32_t>(shape.size()), {}, data};
  std::ranges::copy(shape, operand.shape);
  return operand;
}

OnnxtrainOperand operand_of(const Tensor& tensor) {
  return tensor.defined() ? operand_of(tensor.dtype(), tensor.shape(), tensor.data())
                          : OnnxtrainOperand{};
}

template <class Item>
std::span<const Item> as_list(const Item& item) {
  return {&item, 1};
}

template <class Item>
std::span<const Item> as_list(const std::vector<Item>& items) {
  return items;
}

// The arguments of one call, and the memory that they point into.
class LibraryCall {
 public:
  explicit LibraryCall(const CustomAttributes& attributes) {
    for (const auto& [name, value] : attributes) {
      const auto add = [&](auto items) {
        point_at(items, attributes_.emplace_back(OnnxtrainAttribute{name.c_str(), items.size()}));
      };
      std::visit([&](const auto& given) { add(as_list(given)); }, value);
    }
  }

  // A size that varies becomes a negative entry.
  int64_t entry_for(const Size& size) {
    if (size.is_constant()) return size.value();
    varying_.push_back(size);
    return -std::ssize(varying_);
  }

  Size size_for(int64_t entry) const {
    return entry < 0 && entry >= -std::ssize(varying_) ? varying_[-entry - 1] : Size(entry);
  }

  void run(Function function) {
    const auto size_of = [](const OnnxtrainCall* call, int64_t entry) {
      return static_cast<const LibraryCall*>(call->context)->size_for(entry).value();
    };
    const OnnxtrainCall call{inputs.size(),
                             outputs.size(),
                             attributes_.size(),
                             inputs.data(),
                             outputs.data(),
                             attributes_.data(),
                             size_of,
                             this};
    if (const char* message = function(&call)) fail("its library reports: {}", message);
  }

  std::vector<OnnxtrainOperand> inputs, outputs;

 private:
  void point_at(std::span<const int64_t> numbers, OnnxtrainAttribute& to) {
    to.ints = numbers.data();
  }
  void point_at(std::span<const float> numbers, OnnxtrainAttribute& to) {
    to.floats = numbers.data();
  }
  void point_at(std::span<const std::string> words, OnnxtrainAttribute& to) {
    std::vector<const char*>& pointers = words_.emplace_back();
    for (const std::string& word : words) pointers.push_back(word.c_str());
    to.strings = pointers.data();
  }
  void point_at(std::span<const Tensor> tensors, OnnxtrainAttribute& to) {
    to.tensor = &tensors_.emplace_back(operand_of(tensors[0]));
  }

  std::vector<OnnxtrainAttribute> attributes_;
  std::deque<std::vector<const char*>> words_;
  std::deque<OnnxtrainOperand> tensors_;
  std::vector<Size> varying_;
};

void compute(Function function, std::span<const Tensor> inputs, std::span<const Tensor> outputs,
             const CustomAttributes& attributes) {
  LibraryCall call(attributes);
  for (const Tensor& input : inputs) call.inputs.push_back(operand_of(input));
  for (const Tensor& output : outputs) call.outputs.push_back(operand_of(output));
  call.run(function);
}

std::vector<TensorType> output_types(Function function,
                                     std::span<const std::optional<TensorType>> inputs,
                                     size_t output_count, const CustomAttributes& attributes) {
  LibraryCall call(attributes);
  for (const std::optional<TensorType>& input : inputs) {
    call.inputs.emplace_back();
    if (!input) continue;
    Shape entries;
    for (const Size& size : input->shape) entries.push_back(call.entry_for(size));
    call.inputs.back() = operand_of(input->dtype, entries, nullptr);
  }
  call.outputs.assign(output_count, inputs.empty() ? OnnxtrainOperand{} : call.inputs[0]);
  call.run(function);
  std::vector<TensorType> types;
  for (const OnnxtrainOperand& output : call.outputs) {
    const std::optional<DType> dtype = dtype_from_onnx(output.element_type);
    if (!dtype || output.rank < 0 || output.rank > ONNXTRAIN_CUSTOM_OP_MAX_RANK) {
      fail("its output_types gives output {} the element type {} and {} axes. Correct the library",
           types.size(), output.element_type, output.rank);
    }
    TensorType& type = types.emplace_back(TensorType{*dtype});
    for (const int64_t entry : std::span(output.shape, output.rank))
      type.shape.push_back(call.size_for(entry));
  }
  return types;
}

Customization customization_from(const OnnxtrainCustomOp& entry) {
  Customization given;
  if (entry.compute != nullptr || entry.output_types != nullptr) {
    CustomOp op;
    if (entry.compute != nullptr) op.compute = std::bind_front(compute, entry.compute);
    if (entry.output_types != nullptr)
      op.output_types = std::bind_front(output_types, entry.output_types);
    given.op = std::make_shared<CustomOp>(std::move(op));
  }
  if (entry.gradient != nullptr)
    given.gradient = std::make_shared<GradientDefinition>(entry.key, entry.gradient);
  for (int input = 0; input < 64; ++input) {
    if (((entry.stop_gradient_edges >> input) & 1) != 0) given.stopped_inputs.insert(input);
  }
  return given;
}

const OnnxtrainCustomOps& table_in(void* library) {
  void* entry = dlsym(library, "onnxtrain_custom_ops");
  if (entry == nullptr && dlsym(library, "RegisterCustomOps") != nullptr) {
    fail(
        "it is written for ONNX Runtime's OrtApi, which onnxtrain does not have. Add a function "
        "onnxtrain_custom_ops that lists the same kernels, as onnxtrain_c.h declares it, or "
        "register them from Python with register_custom_op");
  }
  if (entry == nullptr)
    fail("it has no function onnxtrain_custom_ops. Define it as onnxtrain_c.h declares it");
  const OnnxtrainCustomOps* table = reinterpret_cast<decltype(&onnxtrain_custom_ops)>(entry)();
  if (table == nullptr || table->count == 0 || table->ops == nullptr)
    fail("its onnxtrain_custom_ops lists no op");
  if (table->version != ONNXTRAIN_CUSTOM_OPS_VERSION) {
    fail("it has version {} of the interface, not {}. Build it with this release's onnxtrain_c.h",
         table->version, ONNXTRAIN_CUSTOM_OPS_VERSION);
  }
  return *table;
}

}  // namespace

void register_custom_ops_library(const std::filesystem::path& path) try {
  // Without a folder in it, the name would be sought among the system's libraries.
  std::error_code ignored;
  const std::filesystem::path file = std::filesystem::current_path(ignored) / "." / path;
  std::unique_ptr<void, int (*)(void*)> library(dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL),
                                                dlclose);
  if (!library) fail("{}. Give the path of a shared library for this system", dlerror());
  const OnnxtrainCustomOps& table = table_in(library.get());
  std::map<std::string, Customization> by_key;
  for (const OnnxtrainCustomOp& entry : std::span(table.ops, table.count)) {
    if (entry.key == nullptr) fail("op {} has no key", by_key.size());
    if (!by_key.emplace(entry.key, customization_from(entry)).second)
      fail("it lists '{}' twice", entry.key);
  }
  register_all(by_key);
  // Compiled steps may call into it for as long as the process lives.
  std::ignore = library.release();
} catch (const Error& error) {
  fail("the custom op library '{}' cannot be loaded: {}", path.string(), error.what());
}

}  // namespace onnxtrain
