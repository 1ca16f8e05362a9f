#include "capi/loss_scaler.h"

OnnxtrainError* onnxtrain_loss_scaler_get_scale(const OnnxtrainLossScaler* scaler,
                                                double* scale) try {
  *NEED(scale) = NEED(scaler)->scaler.loss_scale();
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_loss_scaler_set_scale(OnnxtrainLossScaler* scaler, double scale) try {
  NEED(scaler)->scaler.set_loss_scale(scale);
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_loss_scaler_skipped_steps(const OnnxtrainLossScaler* scaler,
                                                    int64_t* steps) try {
  *NEED(steps) = NEED(scaler)->scaler.state().skipped_steps;
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_loss_scaler_reset(OnnxtrainLossScaler* scaler) try {
  NEED(scaler)->scaler.reset();
  return nullptr;
}
OR_ERROR

void onnxtrain_loss_scaler_release(OnnxtrainLossScaler* scaler) { delete scaler; }
