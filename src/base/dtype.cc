#include "base/dtype.h"

#include <hwy/base.h>

#include <array>
#include <cmath>
#include <limits>

namespace onnxtrain {
namespace {

struct Description {
  std::string_view name;
  size_t size;
};

constexpr std::array<Description, kDTypeCount> kDescriptions = {{
    {"float32", 4},
    {"float64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"uint8", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"bool", 1},
}};

template <class To, class From>
To convert(From value) {
  if constexpr (hwy::IsSpecialFloat<From>()) {
    return convert<To>(hwy::ConvertScalarTo<float>(value));
  } else if constexpr (hwy::IsSpecialFloat<To>()) {
    return hwy::ConvertScalarTo<To>(static_cast<float>(value));
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> &&
                       !std::is_same_v<To, bool>) {
    using Limits = std::numeric_limits<To>;
    if (std::isnan(value)) return 0;
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    return value <= static_cast<From>(Limits::min()) ? Limits::min() : static_cast<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

template <class From, class To>
void convert_all(const void* const* inputs, void* output, int64_t count) {
  const auto* from = static_cast<const From*>(inputs[0]);
  auto* to = static_cast<To*>(output);
  for (int64_t i = 0; i < count; ++i) to[i] = convert<To>(from[i]);
}

template <class Visitor>
ElementLoop visit_stored(DType dtype, Visitor&& visitor) {
  if (dtype == DType::kFloat16) return visitor(hwy::float16_t{});
  if (dtype == DType::kBFloat16) return visitor(hwy::bfloat16_t{});
  return visit_number(dtype, visitor);
}

}  // namespace

std::string_view name_of(DType dtype) { return kDescriptions[static_cast<int>(dtype)].name; }

size_t size_of(DType dtype) { return kDescriptions[static_cast<int>(dtype)].size; }

ElementLoop cast_loop(DType from, DType to) {
  return visit_stored(from, [to]<class From>(From) -> ElementLoop {
    if (to == DType::kBool) return convert_all<From, bool>;
    return visit_stored(to, []<class To>(To) -> ElementLoop { return convert_all<From, To>; });
  });
}

}  // namespace onnxtrain
