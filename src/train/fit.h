#pragma once

#include "train/session.h"

// The loops over a whole data set.
namespace onnxtrain {

std::vector<EpochRecord> fit(Session& session, const Arrays& data, const FitOptions& options);
Metrics evaluate(Session& session, const Arrays& data, int64_t batch_size);

}  // namespace onnxtrain
