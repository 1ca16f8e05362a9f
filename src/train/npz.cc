#include <miniz.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <optional>

#include "base/dtype.h"
#include "base/error.h"
#include "base/file.h"
#include "base/shape.h"
#include "onnxtrain/arrays.h"

// A .npz file is a zip archive of .npy files. Each of those is a header, which is a Python
// dictionary, and then the elements.
namespace onnxtrain {
namespace {

// No deflate stream expands further, so a greater claim is a lie that would only exhaust memory.
constexpr uint64_t kGreatestExpansion = 1100;

struct NpyHeader {
  std::optional<DType> dtype;  // Nothing for text, objects and records.
  bool big_endian = false;
  bool column_major = false;
  Shape shape;
  size_t length = 0;
};

std::string_view value_of(std::string_view dictionary, std::string_view key) {
  const size_t colon = dictionary.find(':', dictionary.rfind(key));
  const size_t start =
      colon == std::string_view::npos ? colon : dictionary.find_first_not_of(' ', colon + 1);
  if (start == std::string_view::npos) fail("its header has no {}", key);
  return dictionary.substr(start);
}

// For a description such as '<f4'.
std::optional<DType> dtype_from_numpy(std::string_view description) {
  for (int i = 0; i < kDTypeCount && description.size() > 2; ++i) {
    const auto dtype = static_cast<DType>(i);
    const std::string code = text("{}{}'", name_of(dtype)[0], size_of(dtype));
    if (dtype != DType::kBFloat16 && description.substr(2).starts_with(code)) return dtype;
  }
  return std::nullopt;
}

Shape parse_tuple(std::string_view tuple) {
  tuple = tuple.substr(0, tuple.find(')'));
  Shape shape;
  for (size_t at = 0; (at = tuple.find_first_of("-0123456789", at)) != std::string_view::npos;) {
    const auto [end, error] =
        std::from_chars(tuple.data() + at, tuple.data() + tuple.size(), shape.emplace_back());
    if (error != std::errc()) fail("its shape is damaged");
    at = end - tuple.data();
  }
  return shape;
}

NpyHeader parse_header(std::span<const std::byte> bytes) {
  const std::string_view file(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (file.size() < 12 || !file.starts_with("\x93NUMPY")) fail("it is not in NumPy's format");
  const size_t start = file[6] == 1 ? 10 : 12;
  uint32_t length = 0;
  std::memcpy(&length, file.data() + 8, start - 8);
  if (length > file.size() - start) fail("it is cut short");
  const std::string_view dictionary = file.substr(start, length);
  const std::string_view description = value_of(dictionary, "'descr'");
  return {dtype_from_numpy(description), description.starts_with("'>"),
          value_of(dictionary, "'fortran_order'").starts_with("True"),
          parse_tuple(value_of(dictionary, "'shape'")), start + length};
}

// `member` holds the bytes of a .npy file. The result shares them where it can.
Tensor parse_npy(const Tensor& member) {
  const NpyHeader header = parse_header(member.bytes());
  if (!header.dtype) return {};
  const std::span<std::byte> data = member.bytes().subspan(header.length);
  const size_t width = size_of(*header.dtype);
  if (data.size() < element_count(header.shape) * width) fail("it is cut short");
  for (size_t at = 0; header.big_endian && at + width <= data.size(); at += width)
    std::ranges::reverse(data.subspan(at, width));
  Shape strides;
  if (header.column_major) {
    strides = dense_strides(Shape(header.shape.rbegin(), header.shape.rend()));
    std::ranges::reverse(strides);
  }
  return Tensor::view(*header.dtype, header.shape, data.data(), strides,
                      std::make_shared<Tensor>(member));
}

class Zip {
 public:
  explicit Zip(std::span<const std::byte> bytes) : size_(bytes.size()) {
    if (mz_zip_reader_init_mem(&archive_, bytes.data(), bytes.size(), 0) == MZ_FALSE) {
      fail(
          "it is cut short, or is not a .npz file. Save the inputs and the target together with "
          "numpy.savez");
    }
  }
  ~Zip() { mz_zip_reader_end(&archive_); }
  Zip(const Zip&) = delete;
  Zip& operator=(const Zip&) = delete;

  unsigned count() { return mz_zip_reader_get_num_files(&archive_); }

  mz_zip_archive_file_stat entry(unsigned index) {
    mz_zip_archive_file_stat stat;
    check(mz_zip_reader_file_stat(&archive_, index, &stat));
    return stat;
  }

  Tensor extract(const mz_zip_archive_file_stat& stat) {
    if (stat.m_uncomp_size / kGreatestExpansion > size_)
      fail("its size is damaged. Save the file again");
    Tensor bytes = Tensor::uninitialized(DType::kUInt8, {static_cast<int64_t>(stat.m_uncomp_size)});
    check(mz_zip_reader_extract_to_mem(&archive_, stat.m_file_index, bytes.data(),
                                       bytes.byte_size(), 0));
    return bytes;
  }

 private:
  void check(mz_bool succeeded) {
    if (succeeded == MZ_FALSE)
      fail("{}. Save the file again", mz_zip_get_error_string(mz_zip_get_last_error(&archive_)));
  }

  mz_zip_archive archive_{};
  size_t size_;
};

NamedTensors read_members(std::span<const std::byte> bytes) {
  Zip zip(bytes);
  NamedTensors arrays;
  for (unsigned i = 0; i < zip.count(); ++i) {
    const mz_zip_archive_file_stat entry = zip.entry(i);
    const std::filesystem::path path = static_cast<const char*>(entry.m_filename);
    // Archives that people zip by hand hold folders, and macOS adds a hidden twin of each file.
    if (path.extension() != ".npy" || path.filename().string().starts_with("._")) continue;
    const std::string name = path.stem().string();
    try {
      if (!arrays.emplace(name, parse_npy(zip.extract(entry))).second) fail("it is there twice");
    } catch (const Error& error) {
      fail("the array '{}': {}", name, error.what());
    }
  }
  if (arrays.empty()) fail("it holds no arrays. Save the inputs and the target with numpy.savez");
  return arrays;
}

}  // namespace

Arrays Arrays::load(const std::filesystem::path& path) {
  const MappedFile file = map_file(path);
  Arrays arrays;
  arrays.source = path.string();
  try {
    arrays.named = read_members(file.bytes);
  } catch (const Error& error) {
    fail("cannot read '{}': {}", path.string(), error.what());
  }
  // These are the names that numpy.savez gives to arrays passed without one.
  while (auto unnamed = arrays.named.extract(text("arr_{}", arrays.ordered.size()))) {
    if (!unnamed.mapped().defined())
      fail("'{}' of '{}' holds text or objects. Save it as numbers", unnamed.key(), path.string());
    arrays.ordered.push_back(std::move(unnamed.mapped()));
  }
  return arrays;
}

}  // namespace onnxtrain
