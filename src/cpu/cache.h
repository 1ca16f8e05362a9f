#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdint>

namespace onnxtrain::cpu {

// The bytes of one core's L2 cache, which the kernels size their blocks by.
inline int64_t cache_bytes() {
  static const int64_t bytes = [] {
    int64_t reported = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
    reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return std::clamp<int64_t>(reported, 512 << 10, 2 << 20);
  }();
  return bytes;
}

}  // namespace onnxtrain::cpu
