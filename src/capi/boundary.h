#pragma once

#include <span>
#include <string>
#include <vector>

#include "onnxtrain/onnxtrain_c.h"
#include "onnxtrain/source.h"
#include "onnxtrain/tensor.h"

// What each function of the C API does at its edge: check pointers, and stop exceptions.

struct OnnxtrainStrings {
  std::vector<std::string> items;
};

struct OnnxtrainTensor {
  onnxtrain::Tensor tensor;
};

namespace onnxtrain::capi {

// The exception being handled, as an error. `function` is named if it got a null argument.
OnnxtrainError* current_error(const char* function) noexcept;

class NullArgument : public Error {
  using Error::Error;
};

template <class T>
T* checked(T* pointer, const char* name) {
  if (pointer == nullptr) throw NullArgument(name);
  return pointer;
}

template <class T>
std::span<T> checked_span(T* first, size_t count, const char* name) {
  return {count == 0 ? first : checked(first, name), count};
}

int32_t type_number(DType dtype);

// "'a', 'b'"
std::string listed(const std::vector<std::string>& names);

template <class Map>
std::vector<std::string> keys_of(const Map& map) {
  std::vector<std::string> keys;
  for (const auto& entry : map) keys.push_back(entry.first);
  return keys;
}

}  // namespace onnxtrain::capi

// Follows the body of a function that is a `try` block.
#define OR_ERROR                                     \
  catch (...) {                                      \
    return onnxtrain::capi::current_error(__func__); \
  }

// The pointer, unless it is null.
#define NEED(pointer) onnxtrain::capi::checked(pointer, #pointer)
#define NEED_ALL(pointer, count) onnxtrain::capi::checked_span(pointer, count, #pointer)
#define NEED_BYTES(pointer, size) \
  onnxtrain::capi::checked_span(static_cast<const std::byte*>(pointer), size, #pointer)
