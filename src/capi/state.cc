#include "capi/state.h"

#include <algorithm>
#include <array>
#include <cstdio>

#include "capi/boundary.h"

using namespace onnxtrain;
using namespace onnxtrain::capi;

namespace {

CheckpointFormat format_from(int32_t format, const CheckpointState& state) {
  if (format == ONNXTRAIN_FORMAT_AS_LOADED) return state.format();
  if (format == ONNXTRAIN_FORMAT_ORT) return CheckpointFormat::kOrt;
  if (format == ONNXTRAIN_FORMAT_ONNXTRAIN) return CheckpointFormat::kOnnxtrain;
  throw Error(std::to_string(format) + " is no checkpoint format. Use an ONNXTRAIN_FORMAT_ value");
}

Property property_of(const CheckpointState& state, const std::string& name) {
  const auto properties = state.properties();
  const auto found = properties.find(name);
  if (found != properties.end()) return found->second;
  throw Error("there is no property '" + name + "'. The state has " + listed(keys_of(properties)));
}

template <class T>
T typed_property(const CheckpointState& state, const std::string& name) {
  constexpr std::array kGetters = {"int", "float", "string"};
  Property property = property_of(state, name);
  if (std::holds_alternative<T>(property)) return std::get<T>(std::move(property));
  throw Error("the property '" + name + "' is of another type. Use onnxtrain_state_get_" +
              kGetters[property.index()]);
}

}  // namespace

OnnxtrainError* onnxtrain_state_load(const char* path, OnnxtrainState** state) try {
  *NEED(state) = nullptr;
  *state = new OnnxtrainState{CheckpointState(std::filesystem::path(NEED(path)))};
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_state_load_from_buffer(const void* checkpoint, size_t size,
                                                 OnnxtrainState** state) try {
  *NEED(state) = nullptr;
  *state = new OnnxtrainState{CheckpointState(NEED_BYTES(checkpoint, size))};
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_state_save(const OnnxtrainState* state, const char* path,
                                     bool include_optimizer_state, int32_t format,
                                     int32_t* format_written) try {
  const CheckpointFormat wanted = format_from(format, NEED(state)->state);
  const CheckpointFormat written = state->state.save(NEED(path), include_optimizer_state, wanted);
  if (format_written != nullptr) {
    *format_written =
        written == CheckpointFormat::kOrt ? ONNXTRAIN_FORMAT_ORT : ONNXTRAIN_FORMAT_ONNXTRAIN;
  } else if (written != wanted) {
    std::fprintf(stderr, "onnxtrain: '%s' is too large for ORT's format, so it is in onnxtrain's\n",
                 path);
  }
  return nullptr;
}
OR_ERROR

void onnxtrain_state_release(OnnxtrainState* state) { delete state; }

OnnxtrainError* onnxtrain_state_parameter_names(const OnnxtrainState* state,
                                                OnnxtrainStrings** names) try {
  *NEED(names) = nullptr;
  *names = new OnnxtrainStrings{NEED(state)->state.parameter_names()};
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_state_parameter_info(const OnnxtrainState* state, const char* name,
                                               int32_t* type, int64_t* shape, size_t capacity,
                                               size_t* rank, bool* requires_grad) try {
  const ParameterInfo info = NEED(state)->state.parameter_info(NEED(name));
  *NEED(type) = type_number(info.dtype);
  std::copy_n(info.shape.begin(), std::min(capacity, info.shape.size()),
              NEED_ALL(shape, capacity).begin());
  *NEED(rank) = info.shape.size();
  *NEED(requires_grad) = info.requires_grad;
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_state_get_parameter(const OnnxtrainState* state, const char* name,
                                              OnnxtrainTensor** value) try {
  *NEED(value) = nullptr;
  *value = new OnnxtrainTensor{NEED(state)->state.parameter(NEED(name))};
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_state_set_parameter(OnnxtrainState* state, const char* name,
                                              const OnnxtrainTensor* value) try {
  NEED(state)->state.set_parameter(NEED(name), NEED(value)->tensor);
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_state_get_gradient(const OnnxtrainState* state, const char* name,
                                             OnnxtrainTensor** gradient) try {
  *NEED(gradient) = nullptr;
  if (std::optional<Tensor> tensor = NEED(state)->state.gradient(NEED(name)))
    *gradient = new OnnxtrainTensor{std::move(*tensor)};
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_state_property_names(const OnnxtrainState* state,
                                               OnnxtrainStrings** names) try {
  *NEED(names) = nullptr;
  *names = new OnnxtrainStrings{keys_of(NEED(state)->state.properties())};
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_state_property_type(const OnnxtrainState* state, const char* name,
                                              int32_t* type) try {
  *NEED(type) = static_cast<int32_t>(property_of(NEED(state)->state, NEED(name)).index());
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_state_get_int(const OnnxtrainState* state, const char* name,
                                        int64_t* value) try {
  *NEED(value) = typed_property<int64_t>(NEED(state)->state, NEED(name));
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_state_get_float(const OnnxtrainState* state, const char* name,
                                          float* value) try {
  *NEED(value) = typed_property<float>(NEED(state)->state, NEED(name));
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_state_get_string(const OnnxtrainState* state, const char* name,
                                           OnnxtrainStrings** value) try {
  *NEED(value) = nullptr;
  *value = new OnnxtrainStrings{{typed_property<std::string>(NEED(state)->state, NEED(name))}};
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_state_set_int(OnnxtrainState* state, const char* name,
                                        int64_t value) try {
  NEED(state)->state.set_property(NEED(name), value);
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_state_set_float(OnnxtrainState* state, const char* name,
                                          float value) try {
  NEED(state)->state.set_property(NEED(name), value);
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_state_set_string(OnnxtrainState* state, const char* name,
                                           const char* value) try {
  NEED(state)->state.set_property(NEED(name), std::string(NEED(value)));
  return nullptr;
}
OR_ERROR
