#pragma once

#include "onnxtrain/memory_report.h"
#include "train/session.h"

namespace onnxtrain {

MemoryReport report_memory(Session& session, std::span<const Tensor> data);

// A batch of ones. An input that is not in `shapes` takes its sizes from the axes' names, and the
// target from the model's output.
std::vector<Tensor> made_up_batch(Session& session, const std::map<std::string, Shape>& shapes);

}  // namespace onnxtrain
