#include "base/memory.h"

#include <sys/mman.h>

#include <cstdlib>

#include "base/error.h"

namespace onnxtrain {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

[[noreturn]] void fail_allocation(size_t bytes) {
  fail("out of memory: could not allocate {} MB. Use a smaller batch or model", bytes >> 20);
}

// Large blocks are mapped, so that freeing one returns it to the system, and in huge pages,
// which spare the TLB when a matrix is walked by column.
std::shared_ptr<std::byte> map_pages(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) fail_allocation(bytes);
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return {static_cast<std::byte*>(data), [bytes](std::byte* block) { munmap(block, bytes); }};
}

}  // namespace

std::shared_ptr<std::byte> allocate(size_t bytes) {
  if (bytes >= kHugePage) return map_pages(bytes);
  void* data = std::aligned_alloc(kAlignment, (bytes / kAlignment + 1) * kAlignment);
  if (data == nullptr) fail_allocation(bytes);
  return {static_cast<std::byte*>(data), [](std::byte* block) { std::free(block); }};
}

}  // namespace onnxtrain
