#pragma once

#include <ort_format_generated.h>

#include <cstring>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"

// Safe access to the files of ort_format.fbs, in which any field may be absent.
namespace onnxtrain {

// The root table of a buffer that has passed the verifier.
template <class Root>
class Verified {
 public:
  explicit Verified(std::span<const std::byte> bytes) : original_(bytes), start_(bytes.data()) {
    if (bytes.size() >= FLATBUFFERS_MAX_BUFFER_SIZE)
      fail("it is larger than the 2 GiB that its format allows. Use another copy");
    if (reinterpret_cast<uintptr_t>(start_) % alignof(int64_t) != 0) {
      aligned_.assign(bytes.begin(), bytes.end());
      start_ = aligned_.data();
    }
    flatbuffers::Verifier::Options options;
    options.max_tables = bytes.size() / sizeof(flatbuffers::uoffset_t);
    flatbuffers::Verifier verifier(reinterpret_cast<const uint8_t*>(start_), bytes.size(), options);
    if (!verifier.VerifyBuffer<Root>(nullptr)) fail("it is cut short or damaged. Use another copy");
  }
  Verified(const Verified&) = delete;
  Verified& operator=(const Verified&) = delete;

  const Root* operator->() const { return flatbuffers::GetRoot<Root>(start_); }

  // Where a field lies in the bytes that were given.
  std::span<const std::byte> bytes_of(const flatbuffers::Vector<uint8_t>* field) const {
    if (field == nullptr) return {};
    return original_.subspan(reinterpret_cast<const std::byte*>(field->data()) - start_,
                             field->size());
  }

 private:
  std::span<const std::byte> original_;
  std::vector<std::byte> aligned_;
  const std::byte* start_;
};

inline std::string string_of(const flatbuffers::String* field) {
  return flatbuffers::GetString(field);
}

template <class T>
std::vector<const T*> each(const flatbuffers::Vector<flatbuffers::Offset<T>>* field) {
  std::vector<const T*> items;
  for (size_t i = 0; i < flatbuffers::VectorLength(field); ++i) items.push_back(field->Get(i));
  return items;
}

// By bytes, because the verifier lets a vector of 64-bit numbers be misaligned.
template <class T>
std::vector<T> numbers_of(const flatbuffers::Vector<T>* field) {
  std::vector<T> numbers(flatbuffers::VectorLength(field));
  if (!numbers.empty()) std::memcpy(numbers.data(), field->Data(), numbers.size() * sizeof(T));
  return numbers;
}

}  // namespace onnxtrain
