#include "ort/ort_checkpoint.h"

#include "base/file.h"
#include "base/shape.h"
#include "onnx/flat_buffer.h"
#include "onnx/ort_model.h"
#include "onnx/tensors.h"
#include "train/checkpoint_file.h"
#include "train/loss_scaling.h"

namespace onnxtrain {
namespace {

namespace fs = std::filesystem;
using flatbuffers::Offset;

constexpr int kVersion = 2;
constexpr double kDefaultRate = 1e-3;
constexpr size_t kLeastExternalBytes = 64;

// The properties that hold what the format lacks. The rate is text, which keeps all its digits.
constexpr std::string_view kReserved = "onnxtrain.";
constexpr const char* kRate = "onnxtrain.learning_rate";
constexpr const char* kRateStep = "onnxtrain.learning_rate_step";
constexpr const char* kForwardCalls = "onnxtrain.forward_calls";

fs::path external_path(const fs::path& checkpoint) { return checkpoint.string() + ".data"; }

std::string moment_name(size_t index) { return text("momentum{}", index); }

template <class T>
std::optional<T> property_of(const StoredState& state, const char* name) {
  const auto found = state.properties.find(name);
  if (found == state.properties.end()) return std::nullopt;
  if (!std::holds_alternative<T>(found->second))
    fail("its property '{}' is of the wrong type. Use another copy", name);
  return std::get<T>(found->second);
}

void take_reserved_properties(StoredState& state) {
  state.forward_calls = property_of<int64_t>(state, kForwardCalls).value_or(0);
  const std::optional<std::string> rate = property_of<std::string>(state, kRate);
  // ONNX Runtime passes the properties on, so after steps of its own the rate is out of date.
  if (rate && state.optimizer && property_of<int64_t>(state, kRateStep) == state.optimizer->step)
    state.optimizer->rate = parse_number<double>(*rate, kRate);
  ScalerEntries entries;
  for (const auto& [name, value] : state.properties) {
    if (name.starts_with(kReserved) && std::holds_alternative<std::string>(value))
      entries[name.substr(kReserved.size())] = std::get<std::string>(value);
  }
  state.scaler = read_scaler_entries(entries);
  std::erase_if(state.properties, [](auto& entry) { return entry.first.starts_with(kReserved); });
}

std::map<std::string, Property> with_reserved_properties(const StoredState& state) {
  std::map<std::string, Property> properties = state.properties;
  for (const auto& [name, value] : properties) {
    if (name.starts_with(kReserved))
      fail("the property '{}' begins with '{}', which is reserved. Rename it", name, kReserved);
  }
  if (state.forward_calls != 0) properties[kForwardCalls] = state.forward_calls;
  if (state.optimizer && state.optimizer->rate) {
    properties[kRate] = text("{}", *state.optimizer->rate);
    properties[kRateStep] = state.optimizer->step;
  }
  for (const auto& [key, value] : state.scaler ? scaler_entries(*state.scaler) : ScalerEntries())
    properties[text("{}{}", kReserved, key)] = value;
  return properties;
}

class Reader {
 public:
  Reader(std::span<const std::byte> bytes, const fs::path* path) : file_(bytes), path_(path) {}

  StoredState read() {
    if (file_->version() < 1 || file_->version() > kVersion) {
      fail(
          "it has version {} of ONNX Runtime's format, and this release reads 1 and 2. Update "
          "onnxtrain, or use another copy",
          file_->version());
    }
    const ort_format::Parameters* parameters = file_->parameters();
    if (parameters == nullptr) fail("it has no parameters. Use another copy");
    state_.nominal = parameters->nominal();
    for (const auto* tensor : each(parameters->trainable())) read_parameter(*tensor, true);
    for (const auto* tensor : each(parameters->frozen())) read_parameter(*tensor, false);
    const auto groups = each(file_->optimizer_groups());
    if (groups.size() > 1)
      fail(
          "it has {} optimizer groups, and only one is supported. Save it without the "
          "optimizer's state",
          groups.size());
    if (!groups.empty()) read_optimizer(*groups[0]);
    if (file_->properties() != nullptr) read_properties(*file_->properties());
    return std::move(state_);
  }

 private:
  std::span<const std::byte> external_bytes(size_t offset, size_t size) {
    if (path_ == nullptr)
      fail("its data is in a second file. Give the checkpoint's path, not its bytes");
    if (!external_) external_ = map_file(external_path(*path_));
    const std::span<const std::byte> bytes = external_->bytes;
    if (offset > bytes.size() || size > bytes.size() - offset) {
      fail("its data lies beyond the end of '{}'. Copy that file again",
           external_path(*path_).string());
    }
    return bytes.subspan(offset, size);
  }

  Tensor read_tensor(const ort_format::Tensor& tensor, const std::string& name) try {
    const DType dtype = require_dtype(tensor.data_type());
    const Shape shape = numbers_of(tensor.dims());
    const int64_t offset = tensor.external_data_offset();
    const auto bytes = offset < 0 ? file_.bytes_of(tensor.raw_data())
                                  : external_bytes(offset, element_count(shape) * size_of(dtype));
    const auto pages = offset < 0 || bytes.empty() ? nullptr : external_->lend(bytes);
    // Any byte but zero is true, and the kernels expect exactly one.
    return Tensor::copy_of(dtype == DType::kBool ? DType::kUInt8 : dtype, shape, bytes).to(dtype);
  } catch (const Error& error) {
    fail("tensor '{}': {}", name, error.what());
  }

  void read_parameter(const ort_format::Tensor& tensor, bool requires_grad) {
    const std::string name = string_of(tensor.name());
    Tensor value = state_.nominal ? Tensor::uninitialized(require_dtype(tensor.data_type()), {0})
                                  : read_tensor(tensor, name);
    state_.parameters.push_back({name, std::move(value), requires_grad});
  }

  void read_optimizer(const ort_format::OptimizerGroup& group) {
    StoredState::Optimizer& optimizer = state_.optimizer.emplace(StoredState::Optimizer{});
    optimizer.step = group.step();
    for (const ort_format::Moments* moments : each(group.moments())) {
      const std::string parameter = string_of(moments->parameter());
      std::map<std::string, const ort_format::Tensor*> named;
      for (const auto* tensor : each(moments->tensors())) named[string_of(tensor->name())] = tensor;
      std::vector<Tensor> tensors;
      while (tensors.size() < named.size()) {
        const std::string name = moment_name(tensors.size());
        if (!named.contains(name)) fail("'{}' has no '{}'. Use another copy", parameter, name);
        tensors.push_back(read_tensor(*named[name], text("{}/{}", parameter, name)));
      }
      optimizer.moments[parameter] = std::move(tensors);
    }
  }

  void read_properties(const ort_format::Properties& properties) {
    for (const auto* property : each(properties.ints()))
      state_.properties[string_of(property->name())] = property->value();
    for (const auto* property : each(properties.floats()))
      state_.properties[string_of(property->name())] = property->value();
    for (const auto* property : each(properties.strings()))
      state_.properties[string_of(property->name())] = string_of(property->value());
    take_reserved_properties(state_);
  }

  Verified<ort_format::Checkpoint> file_;
  const fs::path* path_;
  std::optional<MappedFile> external_;
  StoredState state_;
};

// A little more than the size of the main file.
size_t main_file_bytes(const StoredState& state, bool external) {
  constexpr size_t kEntryBytes = 256;
  size_t total = 4 * kEntryBytes;
  for (const auto& [name, value, requires_grad] : state.parameters) {
    total += kEntryBytes + name.size();
    if (!external && !state.nominal) total += value.byte_size();
  }
  for (const auto& [name, value] : state.properties) {
    const auto* string = std::get_if<std::string>(&value);
    total += kEntryBytes + name.size() + (string != nullptr ? string->size() : 0);
  }
  if (!state.optimizer) return total;
  for (const auto& [name, moments] : state.optimizer->moments) {
    for (const Tensor& moment : moments) total += kEntryBytes + name.size() + moment.byte_size();
  }
  return total;
}

// ONNX Runtime needs each vector to be there, even an empty one.
class Writer {
 public:
  Writer(const StoredState& state, const fs::path& path, bool external)
      : state_(state), file_(path), builder_(main_file_bytes(state, external)) {
    if (external) external_.emplace(external_path(path));
  }

  void write() {
    const auto properties = add_properties();
    const auto parameters = add_parameters();
    std::vector<Offset<ort_format::OptimizerGroup>> groups;
    if (state_.optimizer) groups.push_back(add_optimizer(*state_.optimizer));
    builder_.Finish(
        ort_format::CreateCheckpointDirect(builder_, kVersion, parameters, &groups, properties),
        std::string(kOrtCheckpointIdentifier).c_str());
    file_.write(std::as_bytes(std::span(builder_.GetBufferPointer(), builder_.GetSize())));
    if (external_) external_->commit();
    file_.commit();
  }

 private:
  int64_t add_external(std::span<const std::byte> bytes) {
    const int64_t padded = round_up(std::ssize(bytes), sizeof(int64_t));
    external_->write(bytes);
    external_->write(std::string(padded - bytes.size(), '\0'));
    return std::exchange(external_size_, external_size_ + padded);
  }

  Offset<ort_format::Tensor> add_tensor(const std::string& name, DType dtype, const Shape& shape,
                                        std::span<const std::byte> bytes, bool external) {
    Offset<flatbuffers::Vector<uint8_t>> data;
    if (!external) {
      builder_.ForceVectorAlignment(bytes.size(), 1, sizeof(int64_t));
      data = builder_.CreateVector(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
    }
    const auto dims = builder_.CreateVector(shape);
    return ort_format::CreateTensor(builder_, builder_.CreateString(name), dims, onnx_number(dtype),
                                    data, 0, external ? add_external(bytes) : -1);
  }

  Offset<ort_format::Parameters> add_parameters() {
    std::vector<Offset<ort_format::Tensor>> trainable;
    std::vector<Offset<ort_format::Tensor>> frozen;
    for (const auto& [name, value, requires_grad] : state_.parameters) {
      const bool external = external_ && value.byte_size() >= kLeastExternalBytes;
      (requires_grad ? trainable : frozen)
          .push_back(state_.nominal
                         ? add_tensor(name, value.dtype(), {}, {}, false)
                         : add_tensor(name, value.dtype(), value.shape(), value.bytes(), external));
    }
    return ort_format::CreateParametersDirect(builder_, &trainable, &frozen, state_.nominal,
                                              external_.has_value());
  }

  Offset<ort_format::OptimizerGroup> add_optimizer(const StoredState::Optimizer& optimizer) {
    std::vector<Offset<ort_format::Moments>> all;
    for (const auto& [name, moments] : optimizer.moments) {
      std::vector<Offset<ort_format::Tensor>> tensors;
      for (const Tensor& moment : moments) {
        tensors.push_back(add_tensor(moment_name(tensors.size()), moment.dtype(), moment.shape(),
                                     moment.bytes(), false));
      }
      if (!tensors.empty())
        all.push_back(ort_format::CreateMomentsDirect(builder_, name.c_str(), &tensors));
    }
    const auto rate = static_cast<float>(optimizer.rate.value_or(kDefaultRate));
    return ort_format::CreateOptimizerGroupDirect(builder_, "group0", optimizer.step, rate, &all);
  }

  Offset<ort_format::Properties> add_properties() {
    std::vector<Offset<ort_format::IntProperty>> ints;
    std::vector<Offset<ort_format::FloatProperty>> floats;
    std::vector<Offset<ort_format::StringProperty>> strings;
    for (const auto& [key, value] : with_reserved_properties(state_)) {
      const auto name = builder_.CreateString(key);
      if (const auto* integer = std::get_if<int64_t>(&value)) {
        ints.push_back(ort_format::CreateIntProperty(builder_, name, *integer));
      } else if (const auto* real = std::get_if<float>(&value)) {
        floats.push_back(ort_format::CreateFloatProperty(builder_, name, *real));
      } else {
        const auto string = builder_.CreateString(std::get<std::string>(value));
        strings.push_back(ort_format::CreateStringProperty(builder_, name, string));
      }
    }
    return ort_format::CreatePropertiesDirect(builder_, &ints, &floats, &strings);
  }

  const StoredState& state_;
  AtomicFile file_;
  std::optional<AtomicFile> external_;
  int64_t external_size_ = 0;
  flatbuffers::FlatBufferBuilder builder_;
};

}  // namespace

StoredState read_ort_checkpoint(std::span<const std::byte> bytes, const fs::path* path) {
  return Reader(bytes, path).read();
}

bool write_ort_checkpoint(const StoredState& state, const fs::path& path, size_t most_bytes) {
  // Only parameters can go to the second file.
  if (main_file_bytes(state, /*external=*/true) > most_bytes) return false;
  Writer(state, path, main_file_bytes(state, /*external=*/false) > most_bytes).write();
  return true;
}

}  // namespace onnxtrain
