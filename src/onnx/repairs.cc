#include "onnx/repairs.h"

#include <algorithm>

#include "base/error.h"

namespace onnxtrain {
namespace {

// In the order of Repair.
const Names kNames = {
    "split",       "ties",   "biases",      "constant_nodes", "modes", "stochastic_depth",
    "masked_rows", "detach", "padding_idx", "logits",         "batch", "decoder_inputs",
    "copy_check"};

}  // namespace

Repairs::Repairs(const Names& as_written) {
  for (const std::string& name : as_written) {
    const auto found = std::ranges::find(kNames, name);
    if (found == kNames.end())
      fail("'{}' in as_written is not a repair. Choose from {}", name, join(kNames));
    left_out_.insert(static_cast<Repair>(found - kNames.begin()));
  }
}

std::string switch_for(Repair repair) {
  return text("[as_written: {}]", kNames[static_cast<size_t>(repair)]);
}

}  // namespace onnxtrain
