#include <cctype>
#include <charconv>
#include <cmath>
#include <map>
#include <memory>

#include "base/error.h"
#include "onnxtrain/step_options.h"

namespace onnxtrain {

int64_t parse_bytes(std::string_view size) {
  static const std::map<std::string, double> kUnits{
      {"", 1},      {"b", 1},        {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},
      {"tb", 1e12}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  double number = 0;
  const char* const end = std::to_address(size.end());
  const char* rest = std::from_chars(std::to_address(size.begin()), end, number).ptr;
  if (rest != end && *rest == ' ') ++rest;
  std::string name(rest, end);
  for (char& letter : name)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  const auto unit = kUnits.find(name);
  const double bytes = unit == kUnits.end() ? 0 : number * unit->second;
  // "1.5" has lost its unit.
  if (!(bytes >= 1 && bytes < 0x1p63) || (unit->second == 1 && bytes != std::floor(bytes))) {
    fail(
        "'{}' is no amount of memory. Give a positive number of bytes, or a number with KB, MB, "
        "GB, TB, KiB, MiB, GiB or TiB, such as '600MB' or '1.5 GiB'",
        size);
  }
  return std::llround(bytes);
}

}  // namespace onnxtrain
