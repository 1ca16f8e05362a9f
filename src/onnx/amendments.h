#pragma once

#include "onnx/lower.h"

namespace onnxtrain {

// How training treats single nodes where the file has no way to say it. The file, and so the
// export, stays as it is. Nodes go by the name of their first output.
struct Amendments {
  // Lowers a node through `lower_plainly`, with what applies to it.
  Results lower(const ::onnx::NodeProto& node, Results inputs, Tracing& tracing,
                const std::function<Results(Results)>& lower_plainly) const;

  std::set<std::pair<std::string, int>> detached_inputs;
  std::map<std::string, int64_t> padding_rows;  // For a Gather: the row that gets no gradient.
  std::set<std::string> evaluating;             // Nodes that never train.
  bool zeroes_masked_rows = false;              // Otherwise a fully masked Softmax row is NaN.
};

}  // namespace onnxtrain
