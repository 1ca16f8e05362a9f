// From an ONNX file and the name of a loss to one optimizer step, with no Python.
// Usage: first_step MODEL.onnx LOSS BATCH.npz PARAMETER...
// The batch has an array for each input of the model, and "labels" or "target".
#include <onnxtrain/onnxtrain_c.h>
#include <stdio.h>
#include <stdlib.h>

static void check(OnnxtrainError* error) {
  if (error == NULL) return;
  fprintf(stderr, "%s\n", onnxtrain_error_message(error));
  onnxtrain_error_release(error);
  exit(1);
}

static void write_artifacts(const char* model, const char* loss, char** parameters, int count) {
  OnnxtrainOptions* options;
  check(onnxtrain_options_create(&options));
  check(onnxtrain_options_add_string(options, "loss", loss));
  check(onnxtrain_options_add_string(options, "optimizer", "adamw"));
  for (int i = 0; i < count; ++i)
    check(onnxtrain_options_add_string(options, "requires_grad", parameters[i]));
  check(onnxtrain_generate_artifacts(model, options, NULL));
  onnxtrain_options_release(options);
}

static double train_step(OnnxtrainSession* session, const OnnxtrainArrays* batch) {
  OnnxtrainStrings* names;
  check(onnxtrain_session_input_names(session, true, &names));
  const size_t count = onnxtrain_strings_count(names);
  OnnxtrainTensor* inputs[count];
  for (size_t i = 0; i < count; ++i)
    check(onnxtrain_arrays_get(batch, onnxtrain_strings_get(names, i), &inputs[i]));

  OnnxtrainTensor* output;
  double loss;
  check(onnxtrain_session_train_step(session, inputs, count, &output, 1));
  check(onnxtrain_tensor_item(output, 0, &loss));
  check(onnxtrain_session_optimizer_step(session));
  check(onnxtrain_session_lazy_reset_grad(session));

  onnxtrain_tensor_release(output);
  for (size_t i = 0; i < count; ++i) onnxtrain_tensor_release(inputs[i]);
  onnxtrain_strings_release(names);
  return loss;
}

int main(int argc, char** argv) {
  if (argc < 5) {
    fprintf(stderr, "Usage: %s MODEL.onnx LOSS BATCH.npz PARAMETER...\n", argv[0]);
    return 2;
  }
  write_artifacts(argv[1], argv[2], argv + 4, argc - 4);

  OnnxtrainArrays* batch;
  OnnxtrainState* state;
  OnnxtrainSession* session;
  check(onnxtrain_arrays_load(argv[3], &batch));
  check(onnxtrain_state_load("checkpoint", &state));
  check(onnxtrain_session_create(state, "training_model.onnx", "eval_model.onnx",
                                 "optimizer_model.onnx", NULL, &session));
  printf("loss %.8g\n", train_step(session, batch));
  check(onnxtrain_state_save(state, "trained_checkpoint", true, ONNXTRAIN_FORMAT_AS_LOADED, NULL));

  onnxtrain_session_release(session);
  onnxtrain_state_release(state);
  onnxtrain_arrays_release(batch);
  return 0;
}
