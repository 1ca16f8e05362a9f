#include "capi/options.h"

#include <algorithm>

namespace onnxtrain::capi {

OptionReader::OptionReader(const OnnxtrainOptions* options, const char* owner) : owner_(owner) {
  if (options != nullptr) unread_ = options->values;
}

std::optional<size_t> OptionReader::choose(const char* name,
                                           const std::vector<std::string>& choices) {
  std::optional<std::string> choice;
  read(name, choice);
  if (!choice) return std::nullopt;
  const auto found = std::ranges::find(choices, *choice);
  if (found == choices.end()) refuse("one of " + listed(choices) + ", but is '" + *choice + "'");
  return found - choices.begin();
}

void OptionReader::finish() const {
  if (unread_.empty()) return;
  throw Error("'" + unread_.begin()->first + "' is no option of " + owner_ + ". Use " +
              listed(known_));
}

void OptionReader::refuse(const std::string& expected) const {
  throw Error("the option '" + known_.back() + "' of " + owner_ + " must be " + expected);
}

void OptionReader::assign(const Value& value, int64_t& field) const {
  if (!std::holds_alternative<int64_t>(value)) refuse("an integer");
  field = std::get<int64_t>(value);
}

void OptionReader::assign(const Value& value, int& field) const {
  int64_t number = 0;
  assign(value, number);
  if (!std::in_range<int>(number)) refuse("an integer of 32 bits");
  field = static_cast<int>(number);
}

void OptionReader::assign(const Value& value, uint64_t& field) const {
  int64_t number = 0;
  assign(value, number);
  field = static_cast<uint64_t>(number);
}

void OptionReader::assign(const Value& value, bool& field) const {
  const auto* number = std::get_if<int64_t>(&value);
  if (number == nullptr || *number < 0 || *number > 1) refuse("the integer 0 or 1");
  field = *number == 1;
}

void OptionReader::assign(const Value& value, double& field) const {
  if (std::holds_alternative<std::string>(value)) refuse("a number");
  const auto* integer = std::get_if<int64_t>(&value);
  field = integer != nullptr ? static_cast<double>(*integer) : std::get<double>(value);
}

void OptionReader::assign(const Value& value, std::string& field) const {
  if (!std::holds_alternative<std::string>(value)) refuse("a string");
  field = std::get<std::string>(value);
}

void OptionReader::assign(const Value& value, std::filesystem::path& field) const {
  std::string path;
  assign(value, path);
  field = path;
}

}  // namespace onnxtrain::capi

OnnxtrainError* onnxtrain_options_create(OnnxtrainOptions** options) try {
  *NEED(options) = nullptr;
  *options = new OnnxtrainOptions;
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_options_add_int(OnnxtrainOptions* options, const char* name,
                                          int64_t value) try {
  NEED(options)->values[NEED(name)].emplace_back(value);
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_options_add_float(OnnxtrainOptions* options, const char* name,
                                            double value) try {
  NEED(options)->values[NEED(name)].emplace_back(value);
  return nullptr;
}
OR_ERROR

OnnxtrainError* onnxtrain_options_add_string(OnnxtrainOptions* options, const char* name,
                                             const char* value) try {
  std::string string = NEED(value);
  NEED(options)->values[NEED(name)].emplace_back(std::move(string));
  return nullptr;
}
OR_ERROR

void onnxtrain_options_release(OnnxtrainOptions* options) { delete options; }
