#include <algorithm>

#include "capi/loss_scaler.h"
#include "capi/options.h"
#include "capi/state.h"
#include "capi/step_options.h"
#include "onnxtrain/module.h"

using namespace onnxtrain;
using namespace onnxtrain::capi;

struct OnnxtrainSession {
  Module module;
  std::optional<ModuleOptimizer> optimizer;
  std::optional<LinearSchedule> schedule;
};

namespace {

OnnxtrainSession* create(const CheckpointState& state, const Source& training,
                         const std::optional<Source>& eval, const std::optional<Source>& optimizer,
                         const OnnxtrainOptions* given) {
  OptionReader reader(given, "a session");
  ModuleOptions options;
  reader.read("threads", options.threads);
  options.step = read_step_options(reader);
  reader.read("stop_gradient", options.stop_gradient);
  const Precision moments = read_precision(reader, "moments");
  reader.finish();
  OnnxtrainSession session{Module(training, state, eval, options)};
  if (optimizer) session.optimizer.emplace(*optimizer, session.module, moments);
  return new OnnxtrainSession(std::move(session));
}

std::optional<Source> optional_source(const char* path) {
  if (path == nullptr || *path == '\0') return std::nullopt;
  return std::filesystem::path(path);
}

std::optional<Source> optional_source(std::span<const std::byte> bytes) {
  if (bytes.empty()) return std::nullopt;
  return bytes;
}

ModuleOptimizer optimizer_of(const OnnxtrainSession* session) {
  if (NEED(session)->optimizer) return *session->optimizer;
  throw Error("the session has no optimizer. Create it with an optimizer model");
}

void step(OnnxtrainSession* session, bool training, std::span<OnnxtrainTensor* const> inputs,
          std::span<OnnxtrainTensor*> outputs, std::optional<double> loss_scale = {}) {
  std::vector<Tensor> tensors;
  for (const auto* input : inputs) tensors.push_back(input != nullptr ? input->tensor : Tensor());
  std::ranges::fill(outputs, nullptr);
  Module& module = NEED(session)->module;
  // A model that is absent has no outputs, and the module says what to do about that.
  const std::vector<std::string>& names = module.output_names(training);
  if (!names.empty() && outputs.size() > names.size()) {
    throw Error(std::to_string(outputs.size()) + " outputs were asked for, but the model has " +
                listed(names));
  }
  const std::vector<Tensor> results =
      training ? module.train_step(tensors, loss_scale) : module.eval_step(tensors);
  std::vector<std::unique_ptr<OnnxtrainTensor>> handles(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) handles[i].reset(new OnnxtrainTensor{results.at(i)});
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = handles[i].release();
}

}  // namespace

OnnxtrainError* onnxtrain_set_seed(uint64_t seed) try {
  set_seed(seed);
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_session_create(OnnxtrainState* state, const char* training_model,
                                         const char* eval_model, const char* optimizer_model,
                                         const OnnxtrainOptions* options,
                                         OnnxtrainSession** session) try {
  *NEED(session) = nullptr;
  *session = create(NEED(state)->state, std::filesystem::path(NEED(training_model)),
                    optional_source(eval_model), optional_source(optimizer_model), options);
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_session_create_from_buffers(
    OnnxtrainState* state, const void* training_model, size_t training_size, const void* eval_model,
    size_t eval_size, const void* optimizer_model, size_t optimizer_size,
    const OnnxtrainOptions* options, OnnxtrainSession** session) try {
  *NEED(session) = nullptr;
  *session = create(NEED(state)->state, NEED_BYTES(training_model, training_size),
                    optional_source(NEED_BYTES(eval_model, eval_size)),
                    optional_source(NEED_BYTES(optimizer_model, optimizer_size)), options);
  return nullptr;
}
OR_ERROR

void onnxtrain_session_release(OnnxtrainSession* session) { delete session; }

OnnxtrainError* onnxtrain_session_input_names(const OnnxtrainSession* session, bool training,
                                              OnnxtrainStrings** names) try {
  *NEED(names) = nullptr;
  *names = new OnnxtrainStrings{NEED(session)->module.input_names(training)};
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_session_output_names(const OnnxtrainSession* session, bool training,
                                               OnnxtrainStrings** names) try {
  *NEED(names) = nullptr;
  *names = new OnnxtrainStrings{NEED(session)->module.output_names(training)};
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_session_train_step(OnnxtrainSession* session,
                                             OnnxtrainTensor* const* inputs, size_t input_count,
                                             OnnxtrainTensor** outputs, size_t output_count) try {
  step(session, /*training=*/true, NEED_ALL(inputs, input_count), NEED_ALL(outputs, output_count));
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_session_scaled_step(OnnxtrainSession* session,
                                              OnnxtrainTensor* const* inputs, size_t input_count,
                                              double loss_scale, OnnxtrainTensor** outputs,
                                              size_t output_count) try {
  step(session, /*training=*/true, NEED_ALL(inputs, input_count), NEED_ALL(outputs, output_count),
       loss_scale);
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_session_all_finite(const OnnxtrainSession* session,
                                             bool* all_finite) try {
  *NEED(all_finite) = optimizer_of(session).all_finite();
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_session_loss_scaler(const OnnxtrainSession* session,
                                              OnnxtrainLossScaler** scaler) try {
  *NEED(scaler) = nullptr;
  *scaler = handle_for(NEED(session)->module.loss_scaler());
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_session_eval_step(OnnxtrainSession* session,
                                            OnnxtrainTensor* const* inputs, size_t input_count,
                                            OnnxtrainTensor** outputs, size_t output_count) try {
  step(session, /*training=*/false, NEED_ALL(inputs, input_count), NEED_ALL(outputs, output_count));
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_session_lazy_reset_grad(OnnxtrainSession* session) try {
  NEED(session)->module.lazy_reset_grad();
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_session_optimizer_step(OnnxtrainSession* session) try {
  optimizer_of(session).step();
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_session_get_learning_rate(const OnnxtrainSession* session,
                                                    double* rate) try {
  *NEED(rate) = optimizer_of(session).learning_rate();
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_session_set_learning_rate(OnnxtrainSession* session, double rate) try {
  optimizer_of(session).set_learning_rate(rate);
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_session_set_linear_schedule(OnnxtrainSession* session,
                                                      int64_t warmup_steps, int64_t total_steps,
                                                      double initial_rate) try {
  session->schedule =
      LinearSchedule(optimizer_of(session), warmup_steps, total_steps, initial_rate);
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_session_schedule_step(OnnxtrainSession* session) try {
  if (!NEED(session)->schedule) throw Error("the session has no schedule. Set one first");
  session->schedule->step();
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_session_parameters_size(const OnnxtrainSession* session,
                                                  bool trainable_only, size_t* count) try {
  *NEED(count) = NEED(session)->module.parameters_size(trainable_only);
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_session_get_parameters(const OnnxtrainSession* session,
                                                 bool trainable_only, float* buffer,
                                                 size_t count) try {
  const Tensor flat = NEED(session)->module.parameters_buffer(trainable_only);
  if (std::cmp_not_equal(count, flat.size())) {
    throw Error("the buffer has " + std::to_string(count) + " floats, but the parameters have " +
                std::to_string(flat.size()) + ". Ask onnxtrain_session_parameters_size");
  }
  std::ranges::copy(flat.values<const float>(), NEED_ALL(buffer, count).begin());
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_session_set_parameters(OnnxtrainSession* session, bool trainable_only,
                                                 const float* buffer, size_t count) try {
  const Tensor flat =
      Tensor::view(DType::kFloat32, {static_cast<int64_t>(count)}, NEED_ALL(buffer, count).data());
  NEED(session)->module.set_parameters(flat, trainable_only);
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_session_export(const OnnxtrainSession* session, const char* path,
                                         const char* const* outputs, size_t output_count) try {
  std::vector<std::string> names;
  for (const char* output : NEED_ALL(outputs, output_count)) names.emplace_back(NEED(output));
  NEED(session)->module.export_model(NEED(path), names);
  return nullptr;
}
OR_ERROR
