#include "onnx/raw_data.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>
#include <onnx/onnx_pb.h>

#include <array>
#include <climits>

namespace onnxtrain {
namespace {

using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

// The fields that lead from a model to the data.
constexpr std::array<int, 3> kPath = {::onnx::ModelProto::kGraphFieldNumber,
                                      ::onnx::GraphProto::kInitializerFieldNumber,
                                      ::onnx::TensorProto::kRawDataFieldNumber};

void append_number(std::string& message, uint32_t number) {
  std::array<uint8_t, 5> bytes{};
  const uint8_t* end = CodedOutputStream::WriteVarint32ToArray(number, bytes.data());
  message.append(reinterpret_cast<const char*>(bytes.data()), end - bytes.data());
}

// Appends the fields of a message that lies `depth` steps along the path.
bool copy_fields(std::span<const std::byte> message, size_t depth, std::string& copy,
                 SplitModel& split) {
  const auto* start = reinterpret_cast<const uint8_t*>(message.data());
  CodedInputStream input(start, static_cast<int>(message.size()));
  const uint32_t wanted =
      WireFormatLite::MakeTag(kPath[depth], WireFormatLite::WIRETYPE_LENGTH_DELIMITED);
  for (int first = 0; first < std::ssize(message); first = input.CurrentPosition()) {
    if (const uint32_t tag = input.ReadTag(); tag != wanted) {
      if (!WireFormatLite::SkipField(&input, tag)) return false;
      copy.append(reinterpret_cast<const char*>(start) + first, input.CurrentPosition() - first);
      continue;
    }
    int size = 0;
    if (!input.ReadVarintSizeAsInt(&size) || !input.Skip(size)) return false;
    const auto field = message.subspan(input.CurrentPosition() - size, size);
    if (depth + 1 == kPath.size()) {
      split.raw_data.back() = field;
      continue;
    }
    if (depth + 2 == kPath.size()) split.raw_data.emplace_back();
    std::string inner;
    if (!copy_fields(field, depth + 1, inner, split)) return false;
    append_number(copy, wanted);
    append_number(copy, inner.size());
    copy += inner;
  }
  return true;
}

}  // namespace

std::optional<SplitModel> split_raw_data(std::span<const std::byte> model) {
  SplitModel split;
  if (model.size() > INT_MAX || !copy_fields(model, 0, split.rest, split)) return std::nullopt;
  return split;
}

}  // namespace onnxtrain
