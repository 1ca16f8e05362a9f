#include "base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>

#include "base/error.h"

namespace onnxtrain {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

struct Descriptor {
  int number;
  ~Descriptor() {
    if (number >= 0) close(number);
  }
};

}  // namespace

std::shared_ptr<const void> MappedFile::lend(std::span<const std::byte> part) const {
  return {part.data(), [part, whole = owner](const std::byte* first) {
            const size_t slack = reinterpret_cast<uintptr_t>(first) % getpagesize();
            madvise(const_cast<std::byte*>(first - slack), slack + part.size(), MADV_DONTNEED);
          }};
}

MappedFile map_file(const std::filesystem::path& path) {
  const Descriptor file{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status{};
  if (file.number < 0 || fstat(file.number, &status) != 0) {
    fail("cannot read '{}': {}. Check the path", path.string(), last_error());
  }
  if (!S_ISREG(status.st_mode)) {
    fail("cannot read '{}': it is {}. Give the path of a file", path.string(),
         S_ISDIR(status.st_mode) ? "a folder" : "not a regular file");
  }
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return {};
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number, 0);
  if (data == MAP_FAILED) fail("cannot map '{}' into memory: {}", path.string(), last_error());
  return {{static_cast<const std::byte*>(data), size},
          std::shared_ptr<void>(data, [size](void* pages) { munmap(pages, size); })};
}

AtomicFile::AtomicFile(std::filesystem::path path) : path_(std::move(path)) {
  std::error_code absent;
  const std::filesystem::file_status existing = status(path_, absent);
  if (exists(existing)) {
    // Renaming over a device, or over a link in place of its target, would destroy it.
    if (!is_regular_file(existing)) {
      fail("cannot write '{}': it is a folder or a device. Give the path of a file",
           path_.string());
    }
    path_ = canonical(path_);
  }
  temporary_ = text("{}.{:08x}.tmp", path_.string(), std::random_device()());
  descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail_to_write();
  if (exists(existing)) fchmod(descriptor_, static_cast<mode_t>(existing.permissions()));
}

AtomicFile::~AtomicFile() {
  close(descriptor_);
  unlink(temporary_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_to_write();
    if (written > 0) bytes = bytes.subspan(written);
  }
}

void AtomicFile::commit() {
  if (fsync(descriptor_) != 0 || rename(temporary_.c_str(), path_.c_str()) != 0) fail_to_write();
  // The new name survives a power cut only once its folder is synced too.
  const Descriptor folder{open(absolute(path_).parent_path().c_str(), O_RDONLY | O_CLOEXEC)};
  fsync(folder.number);
}

void AtomicFile::fail_to_write() const {
  fail("cannot write '{}': {}. Check that its folder exists, is writable and has room",
       path_.string(), last_error());
}

}  // namespace onnxtrain
