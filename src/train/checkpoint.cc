#include "train/checkpoint.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/shape.h"
#include "train/optimizer.h"
#include "train/safetensors.h"

namespace onnxtrain {
namespace {

constexpr std::string_view kFormat = "onnxtrain";
constexpr int64_t kFormatVersion = 1;

// Covers the content and not its arrangement, so any safetensors writer may copy a checkpoint.
std::string checksum_of(const SafeTensors& file) {
  XXH3_state_t hash;
  XXH3_INITSTATE(&hash);
  XXH3_64bits_reset(&hash);
  const auto add_line = [&](const std::string& line) {
    XXH3_64bits_update(&hash, line.data(), line.size());
  };
  for (const auto& [key, value] : file.metadata) {
    if (key != "checksum") add_line(text("{}={}\n", key, value));
  }
  for (const auto& [name, tensor] : file.tensors) {
    add_line(text("{}={}{}\n", name, name_of(tensor.dtype()), to_string(tensor.shape())));
    XXH3_64bits_update(&hash, tensor.data(), tensor.byte_size());
  }
  return text("xxh3:{:016x}", XXH3_64bits_digest(&hash));
}

// Calls visit(key, number) for each number that the metadata holds.
template <class Counters, class Visit>
void for_each_number(Counters& counters, const Visit& visit) {
  visit("step", counters.step);
  visit("seed", counters.seed);
  visit("epochs", counters.position.epochs);
  visit("epochs_in_fit", counters.position.epochs_in_fit);
  visit("row", counters.position.row);
  visit("rows", counters.position.rows);
  visit("epoch_loss", counters.position.totals.loss);
  visit("epoch_weight", counters.position.totals.weight);
  visit("epoch_correct", counters.position.totals.correct);
  visit("epoch_counted", counters.position.totals.counted);
}

struct Entry {
  std::string name;
  const Variable* variable;
  Tensor stored;
};

std::vector<Entry> entries_of(const State& state, const Optimizer& optimizer) {
  const std::vector<std::string_view> slots = slot_names(optimizer);
  std::vector<Entry> entries;
  for (const Variable& variable : state.variables) {
    entries.push_back({variable.weight.name, &variable, variable.value});
    for (size_t i = 0; i < variable.slots.size(); ++i) {
      entries.push_back(
          {text("optimizer/{}/{}", slots[i], variable.weight.name), &variable, variable.slots[i]});
    }
  }
  return entries;
}

template <class Number>
void read_number(SafeTensors& file, const std::string& key, Number& number) {
  const std::string& written = file.metadata[key];
  if (std::from_chars(written.data(), written.data() + written.size(), number).ec != std::errc())
    fail("its '{}' is missing", key);
}

void check_header(SafeTensors& file, const Optimizer& optimizer) {
  if (file.metadata["format"] != kFormat) fail("it is not an onnxtrain checkpoint");
  int64_t version = 0;
  read_number(file, "format_version", version);
  if (version > kFormatVersion)
    fail("it has format version {}, and this release reads up to {}. Update onnxtrain", version,
         kFormatVersion);
  if (file.metadata["checksum"] != checksum_of(file))
    fail("it is damaged: its checksum does not match. Use another copy");
  if (file.metadata["optimizer"] != name_of(optimizer)) {
    fail("it was saved with {}, but this trainer uses {}. Use the same optimizer",
         file.metadata["optimizer"], name_of(optimizer));
  }
}

void check_tensors(const SafeTensors& file, const std::vector<Entry>& entries) {
  constexpr const char* kRemedy =
      "Use the model, optimizer settings and trainable set that it was saved with";
  NamedTensors unclaimed = file.tensors;
  for (const auto& [name, variable, stored] : entries) {
    const auto found = unclaimed.extract(name);
    if (!found) fail("it has no '{}'. {}", name, kRemedy);
    const Shape shape = variable->file_shape();
    const Tensor& saved = found.mapped();
    if (saved.dtype() != stored.dtype() || saved.shape() != shape) {
      fail("its '{}' is {}{}, but the model's is {}{}. {}", name, name_of(saved.dtype()),
           to_string(saved.shape()), name_of(stored.dtype()), to_string(shape), kRemedy);
    }
  }
  if (!unclaimed.empty())
    fail("it has '{}', which this trainer does not. {}", unclaimed.begin()->first, kRemedy);
}

}  // namespace

void save_checkpoint(const State& state, const Optimizer& optimizer,
                     const std::filesystem::path& path) {
  SafeTensors file{{{"format", std::string(kFormat)},
                    {"format_version", std::to_string(kFormatVersion)},
                    {"optimizer", std::string(name_of(optimizer))}}};
  for_each_number(state,
                  [&](const char* key, auto number) { file.metadata[key] = text("{}", number); });
  for (const auto& [name, variable, stored] : entries_of(state, optimizer))
    file.tensors[name] = variable->to_file_layout(stored);
  file.metadata["checksum"] = checksum_of(file);
  file.write(path);
}

void load_checkpoint(State& state, const Optimizer& optimizer, const std::filesystem::path& path) {
  SafeTensors file = SafeTensors::read(path);
  const std::vector<Entry> entries = entries_of(state, optimizer);
  State loaded = state;  // Shares the tensors, and holds the new counters until all is checked.
  try {
    check_header(file, optimizer);
    check_tensors(file, entries);
    for_each_number(loaded, [&](const char* key, auto& number) { read_number(file, key, number); });
    const Position& position = loaded.position;
    if (std::min({loaded.step, position.epochs, position.epochs_in_fit, position.row,
                  position.rows - position.row}) < 0) {
      fail("its counters are out of range. Use another copy");
    }
    for (const auto& [name, variable, stored] : entries)
      file.tensors[name] = variable->to_storage_layout(file.tensors[name]);
  } catch (const Error& error) {
    fail("cannot load '{}': {}", path.string(), error.what());
  }
  for (const Entry& entry : entries)
    std::ranges::copy(file.tensors[entry.name].bytes(), entry.stored.data());
  state = std::move(loaded);
}

}  // namespace onnxtrain
