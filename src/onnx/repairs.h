#pragma once

#include <set>

#include "onnx/model.h"

namespace onnxtrain {

// The ways in which training departs from a file as it is written.
enum class Repair : uint8_t {
  kSplit,
  kTies,
  kBiases,
  kConstantNodes,
  kModes,
  kStochasticDepth,
  kMaskedRows,
  kDetach,
  kPaddingIdx,
  kLogits,
  kBatch,
  kDecoderInputs,
  kCopyCheck,
};

// Which of them a run makes.
class Repairs {
 public:
  // All but those named. Throws for an unknown name.
  explicit Repairs(const Names& as_written);

  bool has(Repair repair) const { return !left_out_.contains(repair); }

 private:
  std::set<Repair> left_out_;
};

// "[as_written: ties]", to end the report of a repair with the way to turn it off.
std::string switch_for(Repair repair);

}  // namespace onnxtrain
