#pragma once

#include "ir/op.h"

namespace onnxtrain::cpu {

// kAdam16Bit, on `count` elements from `first` on. `key` is that of its stream.
using Adam16BitLoop = void (*)(Buffers buffers, uint64_t key, int64_t first, int64_t count);

Adam16BitLoop adam_16_bit_loop();

}  // namespace onnxtrain::cpu
