#pragma once

#include <optional>

#include "train/optimizer.h"

namespace onnxtrain {

// The gradient of a large embedding, held as only the rows that the batch looked up.
class RowGradient {
 public:
  // Gives nothing unless `gradient` is such a table, with few rows that are not zero.
  static std::optional<RowGradient> from(Value gradient);

  // Each of those rows once, among rows of zeros.
  Value distinct_rows() const { return sums_; }

  // As `build_update`, which does not read `inputs.gradient` here.
  Values build_update(const Optimizer& optimizer, UpdateInputs inputs) const;

 private:
  Value indices_;
  Value sums_;
  Value slots_;  // For each index, its row among the sums.
};

}  // namespace onnxtrain
