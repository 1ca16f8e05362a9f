#include "ort/stored_state.h"

#include <cmath>

#include "base/error.h"
#include "onnx/ort_model.h"
#include "ort/ort_checkpoint.h"
#include "ort/own_checkpoint.h"

namespace onnxtrain {
namespace {

namespace fs = std::filesystem;

void refuse_folder_format(const fs::path& path) {
  std::error_code absent;
  const bool folder = is_directory(path, absent);
  if (!folder && path.extension() != ".pbseq") return;
  fail(
      "cannot load '{}': it is {}. A checkpoint is one file, and the older format of ONNX Runtime "
      "before 1.16, a folder of .pbseq files, is not supported. Give the file, or generate the "
      "artifacts again from the model",
      path.string(), folder ? "a folder" : "a .pbseq file");
}

void check_optimizer(const StoredState::Optimizer& optimizer, const StoredState& state,
                     const std::map<std::string, Tensor>& parameters) {
  const double rate = optimizer.rate.value_or(0);
  if (optimizer.step < 0 || !std::isfinite(rate))
    fail("its step or learning rate is out of range. Use another copy");
  for (const auto& [name, moments] : optimizer.moments) {
    const auto found = parameters.find(name);
    if (found == parameters.end())
      fail("it has moments for '{}', which is no parameter. Use another copy", name);
    const Tensor& value = found->second;
    for (const Tensor& moment : moments) {
      const bool type_fits = moment.dtype() == value.dtype() || moment.dtype() == DType::kBFloat16;
      if (state.nominal || (type_fits && moment.shape() == value.shape())) continue;
      fail("'{}' is {}{}, but its moment is {}{}. Use another copy", name, name_of(value.dtype()),
           to_string(value.shape()), name_of(moment.dtype()), to_string(moment.shape()));
    }
  }
}

void check_consistent(const StoredState& state) {
  std::map<std::string, Tensor> parameters;
  for (const auto& [name, value, requires_grad] : state.parameters) {
    if (!parameters.emplace(name, value).second) fail("it has '{}' twice. Use another copy", name);
  }
  if (state.forward_calls < 0) fail("its counters are out of range. Use another copy");
  if (state.optimizer) check_optimizer(*state.optimizer, state, parameters);
}

// ONNX Runtime cannot use moments in bfloat16.
StoredState with_wide_moments(StoredState state) {
  for (const StoredState::Parameter& parameter : state.parameters) {
    if (!state.optimizer || !state.optimizer->moments.contains(parameter.name)) continue;
    for (Tensor& moment : state.optimizer->moments[parameter.name]) {
      if (moment.dtype() == DType::kBFloat16) moment = moment.to(parameter.value.dtype());
    }
  }
  return state;
}

ReadState parse(const MappedFile& file, const fs::path* path) {
  if (has_identifier(file.bytes, kOrtCheckpointIdentifier))
    return {read_ort_checkpoint(file.bytes, path), CheckpointFormat::kOrt};
  constexpr size_t kHeaderStart = 8;
  if (file.bytes.size() > kHeaderStart && file.bytes[kHeaderStart] == std::byte{'{'})
    return {read_own_checkpoint(file), CheckpointFormat::kOnnxtrain};
  fail("it is {}. Give the checkpoint that generate_artifacts or a save wrote",
       file.bytes.empty() ? "empty" : "a checkpoint neither of ONNX Runtime nor of onnxtrain");
}

}  // namespace

ReadState read_state(const Source& checkpoint) {
  const auto* path = std::get_if<fs::path>(&checkpoint);
  if (path != nullptr) refuse_folder_format(*path);
  const MappedFile file = path != nullptr ? map_file(*path) : MappedFile{std::get<1>(checkpoint)};
  try {
    ReadState read = parse(file, path);
    check_consistent(read.state);
    return read;
  } catch (const Error& error) {
    fail("cannot load {}: {}", path != nullptr ? text("'{}'", path->string()) : "the checkpoint",
         error.what());
  }
}

CheckpointFormat write_state(const StoredState& state, const fs::path& path,
                             CheckpointFormat format) {
  if (format == CheckpointFormat::kOrt && write_ort_checkpoint(with_wide_moments(state), path))
    return format;
  write_own_checkpoint(state, path);
  return CheckpointFormat::kOnnxtrain;
}

}  // namespace onnxtrain
