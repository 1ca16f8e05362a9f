// Matrix products of 16-bit operands. They are converted on their way into the micro-kernel's
// buffers: to pairs where the processor has a bfloat16 dot product, and else to rounded floats.

// Only this file is compiled for the targets that have that product too.
#undef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS                                                                \
  (~(HWY_AVX3_SPR | HWY_AVX3_ZEN4 | HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_NEON_WITHOUT_AES | \
     HWY_EMU128))

#include "cpu/simd/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/half.cc"
#include <hwy/foreach_target.h>  // Includes this file again for each instruction set.

#include "cpu/simd/matrix-inl.h"

HWY_BEFORE_NAMESPACE();
namespace onnxtrain::cpu::HWY_NAMESPACE {
namespace {

using Bits = uint16_t;
constexpr hn::Rebind<Bits, Floats> kBits;

// The lanes from `count` on are zero.
template <class Tag>
HWY_INLINE auto load_some(Tag tag, const hn::TFromD<Tag>* from, int64_t count) {
  return count >= static_cast<int64_t>(hn::MaxLanes(tag))
             ? hn::LoadU(tag, from)
             : hn::LoadN(tag, from, std::max<int64_t>(count, 0));
}

template <class Half>
HWY_INLINE Vector widened(hn::Vec<decltype(kBits)> bits) {
  const Vector value = hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<Half, Floats>(), bits));
  if constexpr (std::is_same_v<Half, hwy::float16_t> &&
                (HWY_TARGET & (HWY_SSE2 | HWY_EMU128)) != 0) {
    // Without an instruction for it, Highway reads infinity and NaN as numbers from 65536 up.
    return hn::IfThenElse(hn::Abs(value) >= splat(65536), hn::Or(value, splat(kInfinity)), value);
  }
  return value;
}

template <class Half>
HWY_INLINE auto narrowed(Vector x) {
  return hn::BitCast(kBits, hn::DemoteTo(hn::Rebind<Half, Floats>(), x));
}

// A format makes a vector of words from floats or from 16-bit elements. `along` takes `count`
// neighbours in depth. `across` takes `count` columns of B, or rows of A, from `depth` lines that
// are `stride` apart.
template <class Half>
struct Rounded {
  static constexpr int64_t kPerWord = 1;

  static HWY_INLINE Vector along(const float* from, int64_t count) {
    return widened<Half>(narrowed<Half>(load_some(kFloats, from, count)));
  }
  static HWY_INLINE Vector along(const Bits* from, int64_t count) {
    return widened<Half>(load_some(kBits, from, count));
  }
  template <class T>
  static HWY_INLINE Vector across(const T* from, int64_t count, int64_t /*stride*/,
                                  int64_t /*depth*/) {
    return along(from, count);
  }
  static void multiply(const Product& product) { matrix_loops().multiply(product); }
  static void scale_packed(float* packed, float factor, int64_t count) {
    matrix_loops().scale_packed(packed, factor, count);
  }
};

#if HWY_NATIVE_DOT_BF16
struct Paired {
  static constexpr int64_t kPerWord = 2;
  // The operands' own rounding is far greater than a long sum's.
  static constexpr int64_t kUsualTerms = 1 << 20;
  static constexpr hn::Repartition<hwy::bfloat16_t, Floats> kHalves{};
  static constexpr hn::Repartition<Bits, Floats> kAllBits{};

  static HWY_INLINE Vector along(const float* from, int64_t count) {
    return hn::BitCast(kFloats,
                       hn::OrderedDemote2To(kHalves, load_some(kFloats, from, count),
                                            load_some(kFloats, from + kLanes, count - kLanes)));
  }
  static HWY_INLINE Vector along(const Bits* from, int64_t count) {
    return hn::BitCast(kFloats, load_some(kAllBits, from, count));
  }

  static HWY_INLINE Vector interleaved(hn::Vec<decltype(kAllBits)> halves) {
    const auto lanes = hn::Iota(kAllBits, 0);
    const auto order =
        hn::ShiftRight<1>(lanes) + (lanes & hn::Set(kAllBits, 1)) * hn::Set(kAllBits, kLanes);
    return hn::BitCast(kFloats, hn::TableLookupLanes(halves, hn::IndicesFromVec(kAllBits, order)));
  }
  static HWY_INLINE Vector across(const float* from, int64_t count, int64_t stride, int64_t depth) {
    const Vector second = depth > 1 ? load_some(kFloats, from + stride, count) : hn::Zero(kFloats);
    return interleaved(hn::BitCast(
        kAllBits, hn::OrderedDemote2To(kHalves, load_some(kFloats, from, count), second)));
  }
  static HWY_INLINE Vector across(const Bits* from, int64_t count, int64_t stride, int64_t depth) {
    const auto second = depth > 1 ? load_some(kBits, from + stride, count) : hn::Zero(kBits);
    return interleaved(hn::Combine(kAllBits, second, load_some(kBits, from, count)));
  }

  static HWY_INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
    Vector unused = sum;
    return hn::ReorderWidenMulAccumulate(kFloats, hn::BitCast(kHalves, a), hn::BitCast(kHalves, b),
                                         sum, unused);
  }
  static void multiply(const Product& product) { multiply_words<Paired>(product); }

  static void scale_packed(float* packed, float factor, int64_t count) {
    for_each_vector(count, [=](auto lanes) HWY_ATTR {
      const auto pairs = hn::BitCast(kHalves, lanes.load(packed));
      const auto scaled =
          hn::OrderedDemote2To(kHalves, hn::PromoteLowerTo(kFloats, pairs) * splat(factor),
                               hn::PromoteUpperTo(kFloats, pairs) * splat(factor));
      lanes.store(hn::BitCast(kFloats, scaled), packed);
    });
  }
};
#endif

// Some rows of A, or columns of B: `lines` of `depth` elements each.
template <class T>
struct Lines {
  const T* data;
  int64_t lines, depth;
  int64_t line_stride, depth_stride;
};

// Calls use(Lines) for the first rows of `a`.
template <class Use>
HWY_INLINE void with_lines(Matrix a, int64_t rows, int64_t depth, const Use& use) {
  if (a.is_half)
    return use(
        Lines{reinterpret_cast<const Bits*>(a.data), rows, depth, a.row_stride, a.column_stride});
  use(Lines{a.data, rows, depth, a.row_stride, a.column_stride});
}

// One vector of a line's words, from element k on.
template <class Format, class T>
HWY_INLINE Vector words_of_line(const Lines<T>& x, int64_t line, int64_t k) {
  const T* first = x.data + line * x.line_stride + k * x.depth_stride;
  if (HWY_LIKELY(x.depth_stride == 1)) return Format::along(first, x.depth - k);
  std::array<T, kLanes * Format::kPerWord> gathered{};
  for (int64_t i = 0; i < std::min(std::ssize(gathered), x.depth - k); ++i)
    gathered[i] = first[i * x.depth_stride];
  return Format::along(gathered.data(), std::ssize(gathered));
}

// To [lines][words], with whole vectors in each line.
template <class Format, class T>
void convert_lines(Lines<T> x, float* to, int64_t stride) {
  for (int64_t line = 0; line < x.lines; ++line, to += stride) {
    for (int64_t k = 0; k < x.depth; k += kLanes * Format::kPerWord)
      hn::Store(words_of_line<Format>(x, line, k), kFloats, to + k / Format::kPerWord);
  }
}

// To panels of [words][kWidth lines], for lines that lie side by side. It sweeps a little of the
// depth at a time across all the panels, so that the reads are sequential.
template <class Format, int64_t kWidth, class T>
void convert_to_panels(Lines<T> x, float* panels, int64_t panel_stride) {
  constexpr int64_t kDepthAtOnce = 8;
  for (int64_t first = 0; first < x.depth; first += kDepthAtOnce) {
    const int64_t last = std::min(x.depth, first + kDepthAtOnce);
    float* panel = panels;
    for (int64_t line = 0; line < x.lines; line += kWidth, panel += panel_stride) {
      for (int64_t k = first; k < last; k += Format::kPerWord) {
        UNROLLED for (int64_t at = 0; at < kWidth; at += kLanes) {
          const Vector words = Format::across(x.data + k * x.depth_stride + line + at,
                                              x.lines - line - at, x.depth_stride, x.depth - k);
          hn::Store(words, kFloats, panel + k / Format::kPerWord * kWidth + at);
        }
      }
    }
  }
}

// The same for any other lines, a square of words at a time.
template <class Format, class T>
void transpose_to_panels(Lines<T> x, float* panels, int64_t panel_stride) {
  const int64_t words = ceil_div(x.depth, Format::kPerWord);
  for (int64_t line = 0; line < x.lines; line += kLanes) {
    float* to = panels + line / kTileColumns * panel_stride + line % kTileColumns;
    for (int64_t word = 0; word < words; word += kLanes) {
      const int64_t k = word * Format::kPerWord;
      const bool is_whole = x.depth_stride == 1 && line + kLanes <= x.lines &&
                            x.depth - k >= kLanes * Format::kPerWord;
      Vector square[kLanes];
      if (is_whole) {
        UNROLLED for (int i = 0; i < kLanes; ++i) square[i] =
            Format::along(x.data + (line + i) * x.line_stride + k, 2 * kLanes);
      } else {
        HWY_ALIGN float part[kLanes * kLanes] = {};
        convert_lines<Format>(
            Lines{x.data + line * x.line_stride + k * x.depth_stride,
                  std::min(kLanes, x.lines - line),
                  std::min(kLanes * Format::kPerWord, x.depth - k), x.line_stride, x.depth_stride},
            part, kLanes);
        UNROLLED for (int i = 0; i < kLanes; ++i) square[i] = hn::Load(kFloats, part + i * kLanes);
      }
      transpose_square(square);
      UNROLLED for (int i = 0; i < kLanes; ++i) {
        if (word + i < words) hn::Store(square[i], kFloats, to + (word + i) * kTileColumns);
      }
    }
  }
}

template <class Format>
void pack(Matrix b, int64_t depth, int64_t columns, float* packed, int64_t panel_stride) {
  with_lines(b.transposed(), columns, depth, [=](auto x) HWY_ATTR {
    if (x.line_stride == 1) return convert_to_panels<Format, kTileColumns>(x, packed, panel_stride);
    transpose_to_panels<Format>(x, packed, panel_stride);
  });
}

// A is converted in blocks of this many words of depth, and up to this many rows.
constexpr int64_t kBlockWords = 384;
constexpr int64_t kBlockRows = 48;

template <class Format>
HWY_INLINE void multiply_rows(const Product& product, Range rows, Matrix words) {
  Product part = product;
  part.a = words;
  part.rows = rows.size();
  part.depth = ceil_div(product.depth, Format::kPerWord);
  part.c = product.c.from(rows.begin);
  if (product.c_rows != nullptr) part.c_rows += rows.begin;
  Format::multiply(part);
}

// So few rows at once that their words stay in L1.
template <class Format>
void multiply_by_rows(const Product& product, float* buffer) {
  const int64_t stride = round_up(ceil_div(product.depth, Format::kPerWord), kLanes);
  const int64_t most_rows =
      std::max<int64_t>(kBlockWords / std::max(stride, kLanes), 1) * kTileRows;
  const int64_t groups = ceil_div(product.rows, most_rows);
  for (int64_t group = 0; group < groups; ++group) {
    const Range rows = part_of(product.rows, groups, group, most_rows > kTileRows ? kTileRows : 1);
    with_lines(product.a.from(rows.begin, 0), rows.size(), product.depth,
               [=](auto x) HWY_ATTR { convert_lines<Format>(x, buffer, stride); });
    multiply_rows<Format>(product, rows, {buffer, stride, 1});
  }
}

// A transposed A becomes strips of a cache line's width.
template <class Format>
void multiply_by_columns(const Product& product, float* buffer) {
  constexpr int64_t kStrip = 16;
  const int64_t stride = ceil_div(product.depth, Format::kPerWord) * kStrip;
  for (int64_t first = 0; first < product.rows; first += kBlockRows) {
    const int64_t end = std::min(product.rows, first + kBlockRows);
    with_lines(product.a.from(first, 0), end - first, product.depth,
               [=](auto x) HWY_ATTR { convert_to_panels<Format, kStrip>(x, buffer, stride); });
    for (int64_t row = first; row < end; row += kStrip)
      multiply_rows<Format>(product, {row, std::min(end, row + kStrip)},
                            {buffer + (row - first) / kStrip * stride, 1, kStrip});
  }
}

template <class Format>
void multiply(const Product& product) {
  HWY_ALIGN float buffer[kBlockRows * kBlockWords];
  const bool by_columns = product.a.row_stride == 1 && product.a.column_stride != 1;
  const int64_t most_depth = (by_columns ? 1 : 2) * kBlockWords * Format::kPerWord;
  Product block = product;
  block.packed_depth = ceil_div(std::max(product.depth, product.packed_depth), Format::kPerWord);
  // A product of depth zero still writes its result.
  for (int64_t k = 0; k == 0 || k < product.depth; k += most_depth) {
    block.a = product.a.from(0, k);
    block.b = product.b + k / Format::kPerWord * kTileColumns;
    block.depth = std::min(most_depth, product.depth - k);
    (by_columns ? multiply_by_columns<Format> : multiply_by_rows<Format>)(block, buffer);
    block.bias = nullptr;
    block.accumulate = true;
  }
}

template <class Format>
const MatrixLoops* table_for() {
  static const MatrixLoops kLoops{.lanes = kLanes,
                                  .tile_columns = kTileColumns,
                                  .multiply = multiply<Format>,
                                  .pack = pack<Format>,
                                  .scale_packed = Format::scale_packed,
                                  .rounds = true,
                                  .depth_per_row = Format::kPerWord};
  return &kLoops;
}

const MatrixLoops* half_matrix_table(DType precision, [[maybe_unused]] bool may_pair) {
  if (precision == DType::kFloat16) return table_for<Rounded<hwy::float16_t>>();
#if HWY_NATIVE_DOT_BF16
  if (may_pair) return table_for<Paired>();
#endif
  return table_for<Rounded<hwy::bfloat16_t>>();
}

template <class Half>
void widen(const void* from, float* to, int64_t count) {
  for_each_vector(count, [=](auto lanes) HWY_ATTR {
    lanes.store(widened<Half>(lanes.load(kBits, static_cast<const Bits*>(from))), to);
  });
}

template <class Half>
void narrow(const float* from, void* to, int64_t count) {
  for_each_vector(count, [=](auto lanes) HWY_ATTR {
    lanes.store(narrowed<Half>(lanes.load(from)), kBits, static_cast<Bits*>(to));
  });
}

const HalfLoops* half_table(DType dtype) {
  static constexpr HalfLoops kFloat16{widen<hwy::float16_t>, narrow<hwy::float16_t>};
  static constexpr HalfLoops kBFloat16{widen<hwy::bfloat16_t>, narrow<hwy::bfloat16_t>};
  return dtype == DType::kFloat16 ? &kFloat16 : &kBFloat16;
}

}  // namespace
}  // namespace onnxtrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace onnxtrain::cpu {

HWY_EXPORT(half_matrix_table);
const MatrixLoops& matrix_loops(DType precision, bool may_pair) {
  return is_half(precision) ? *HWY_DYNAMIC_DISPATCH(half_matrix_table)(precision, may_pair)
                            : matrix_loops();
}

HWY_EXPORT(half_table);
const HalfLoops& half_loops(DType dtype) { return *HWY_DYNAMIC_DISPATCH(half_table)(dtype); }

}  // namespace onnxtrain::cpu
#endif
