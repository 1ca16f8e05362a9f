#include "onnxtrain/custom_ops.h"

#include "capi/boundary.h"

OnnxtrainError* onnxtrain_register_custom_ops_library(const char* path) try {
  onnxtrain::register_custom_ops_library(NEED(path));
  return nullptr;
}
OR_ERROR
