// Prints the losses and the scheduled rates that ONNX Runtime's tests expect of their MLP. Run it
// in the folder of those files.
#include <onnxtrain/onnxtrain_c.h>
#include <stdio.h>
#include <stdlib.h>

static void check(OnnxtrainError* error) {
  if (error == NULL) return;
  fprintf(stderr, "%s\n", onnxtrain_error_message(error));
  exit(1);
}

static void print_loss(OnnxtrainSession* session, OnnxtrainTensor* const* inputs) {
  OnnxtrainTensor* output;
  double loss;
  check(onnxtrain_session_lazy_reset_grad(session));
  check(onnxtrain_session_train_step(session, inputs, 2, &output, 1));
  check(onnxtrain_tensor_item(output, 0, &loss));
  printf("%.9g\n", loss);
  onnxtrain_tensor_release(output);
}

// The features come as float32 on standard input.
int main(void) {
  static float features[2 * 784];
  const int32_t labels[2] = {1, 1};
  const int64_t shape[2] = {2, 784};
  if (fread(features, sizeof features, 1, stdin) != 1) return 2;
  OnnxtrainTensor* inputs[2];
  check(onnxtrain_tensor_view(ONNXTRAIN_FLOAT32, shape, 2, features, sizeof features, &inputs[0]));
  check(onnxtrain_tensor_view(ONNXTRAIN_INT32, shape, 1, labels, sizeof labels, &inputs[1]));

  OnnxtrainState* state;
  OnnxtrainSession* session;
  check(onnxtrain_state_load("checkpoint.ckpt", &state));
  check(onnxtrain_session_create(state, "training_model.onnx", NULL, "adamw.onnx", NULL, &session));
  onnxtrain_state_release(state);
  print_loss(session, inputs);
  print_loss(session, inputs);
  check(onnxtrain_session_optimizer_step(session));
  print_loss(session, inputs);
  onnxtrain_session_release(session);

  check(onnxtrain_state_load("checkpoint.ckpt", &state));
  check(onnxtrain_session_create(state, "training_model.onnx", NULL, "adamw.onnx", NULL, &session));
  check(onnxtrain_session_set_linear_schedule(session, 2, 4, 0.1));
  print_loss(session, inputs);
  for (int step = 0; step < 4; ++step) {
    double rate;
    check(onnxtrain_session_optimizer_step(session));
    check(onnxtrain_session_schedule_step(session));
    check(onnxtrain_session_get_learning_rate(session, &rate));
    printf("%.9g\n", rate);
  }
  onnxtrain_session_release(session);
  onnxtrain_state_release(state);
  onnxtrain_tensor_release(inputs[0]);
  onnxtrain_tensor_release(inputs[1]);
  return 0;
}
