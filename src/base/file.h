#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

namespace onnxtrain {

// A whole file, mapped read-only for as long as `owner` is held.
struct MappedFile {
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;

  // An owner for some of the bytes. Once it is dropped, they no longer count as this process's
  // memory until they are read again.
  std::shared_ptr<const void> lend(std::span<const std::byte> part) const;
};

MappedFile map_file(const std::filesystem::path& path);

// Writes under a temporary name. `path` changes only in `commit`, and then all at once.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  void write(std::span<const std::byte> bytes);
  void write(std::string_view bytes) { write(std::as_bytes(std::span(bytes))); }
  void commit();

 private:
  [[noreturn]] void fail_to_write() const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  int descriptor_ = -1;
};

}  // namespace onnxtrain
