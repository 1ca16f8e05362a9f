#include "cpu/simd/quantized.h"

#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/quantized.cc"
#include <hwy/foreach_target.h>  // Includes this file again for each instruction set.

#include "cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxtrain::cpu::HWY_NAMESPACE {
namespace {

// A vector's worth of codes, as unsigned numbers.
template <int kBits>
HWY_INLINE auto load_codes(const uint8_t* bytes) {
  if constexpr (kBits == 8) {
    return hn::PromoteTo(kWords, hn::LoadU(hn::Rebind<uint8_t, Floats>(), bytes));
  } else if constexpr (kBits * kLanes <= 32) {
    uint32_t all = 0;
    std::memcpy(&all, bytes, kBits * kLanes / 8);
    return (word(all) >> (hn::Iota(kWords, 0) * word(kBits))) & word((1 << kBits) - 1);
  } else {
    // Each byte is widened to a pair of lanes, and its upper half moves to the second.
    using Pairs = hn::Repartition<uint64_t, Floats>;
    const auto pairs = hn::PromoteTo(Pairs(), hn::LoadU(hn::Rebind<uint8_t, Pairs>(), bytes));
    return hn::BitCast(kWords, pairs | hn::ShiftLeft<28>(pairs)) & word(15);
  }
}

HWY_INLINE Vector load_settings(BlockSettings settings, int64_t at) {
  return settings.step == 0 ? hn::Set(kFloats, *settings.values)
                            : hn::LoadU(kFloats, settings.values + at);
}

// `count` codes from number `first` on. `sign_bit` is zero for unsigned ones.
template <int kBits>
HWY_INLINE void dequantize_run(const uint8_t* codes, uint64_t first, int64_t count, int sign_bit,
                               BlockSettings scales, BlockSettings zero_points, float* out) {
  constexpr uint64_t kPerByte = 8 / kBits;
  const auto one = [&](int64_t at) {
    const int byte = codes[(first + at) / kPerByte];
    const int code = byte >> ((first + at) % kPerByte * kBits) & ((1 << kBits) - 1);
    out[at] = (static_cast<float>((code ^ sign_bit) - sign_bit) - *zero_points.from(at).values) *
              *scales.from(at).values;
  };
  const auto sign = hn::Set(kInts, sign_bit);
  int64_t at = 0;
  for (; (first + at) % kPerByte != 0 && at < count; ++at) one(at);
  for (const uint8_t* bytes = codes + (first + at) / kPerByte; at + kLanes <= count;
       at += kLanes, bytes += kLanes / kPerByte) {
    const auto whole = (hn::BitCast(kInts, load_codes<kBits>(bytes)) ^ sign) - sign;
    const Vector centered = hn::ConvertTo(kFloats, whole) - load_settings(zero_points, at);
    hn::StoreU(centered * load_settings(scales, at), kFloats, out + at);
  }
  for (; at < count; ++at) one(at);
}

template <int kBits>
void dequantize(const QuantizedMatrix& matrix, Range rows, Range columns, RowSpan out) {
  const auto [packing, codes, scales, zero_points] = matrix;
  const int sign_bit = packing.is_signed ? 1 << (kBits - 1) : 0;
  const int64_t width = packing.block_columns;
  const int64_t across = packing.blocks_across();
  const int64_t first_block = columns.begin / width;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t first = row * packing.row_stride;
    int64_t block = row / packing.block_rows * across + first_block;
    float* y = out[row - rows.begin];
    if (width == 1) {
      dequantize_run<kBits>(codes, first + columns.begin, columns.size(), sign_bit,
                            scales.from(block), zero_points.from(block), y);
      continue;
    }
    for (int64_t at = columns.begin, end = (first_block + 1) * width; at < columns.end;
         at = end, end += width, ++block) {
      const float scale = *scales.from(block).values;
      const float zero_point = *zero_points.from(block).values;
      dequantize_run<kBits>(codes, first + at, std::min(end, columns.end) - at, sign_bit,
                            {&scale, 0}, {&zero_point, 0}, y + (at - columns.begin));
    }
  }
}

DequantizeLoop loop_for(int64_t bits) {
  return bits == 8 ? dequantize<8> : bits == 4 ? dequantize<4> : dequantize<2>;
}

}  // namespace
}  // namespace onnxtrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxtrain::cpu {

HWY_EXPORT(loop_for);
DequantizeLoop dequantize_loop(int64_t bits) { return HWY_DYNAMIC_DISPATCH(loop_for)(bits); }

}  // namespace onnxtrain::cpu
#endif
