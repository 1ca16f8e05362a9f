#pragma once

#include "harness.h"

// Random convolutional networks.
namespace onnxtrain::testing {

struct WindowShape {
  int64_t side = 1, stride = 1, dilation = 1, padding = 0, groups = 1;
};

Value convolve(RandomCase& sample, Value x, int64_t channels, WindowShape shape);

// A copy of the graph whose outputs are `y`, then the gradient of each input for a random one of y.
std::unique_ptr<Graph> with_gradients(RandomCase& sample, Value y);

// Four layers on images of about this extent, with their gradients.
std::unique_ptr<Graph> random_network(RandomCase& sample, int64_t extent);

}  // namespace onnxtrain::testing
