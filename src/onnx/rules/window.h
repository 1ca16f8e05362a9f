#pragma once

#include "onnx/node.h"
#include "ops/window.h"

// The attributes that ONNX's convolutions and pooling share.
namespace onnxtrain {

struct PaddedWindow {
  ops::Window window;
  Dims padding_after;
};

// The axes after the batch and the channels.
Dims spatial_shape(Value channels_first);

// The window that a node describes over an input of these spatial sizes.
PaddedWindow window_over(const OnnxNode& node, const Dims& input, const Shape& kernel);

// For a transposed op: the window that it describes, given the sizes of the window's output.
ops::Window window_onto(const OnnxNode& node, const Dims& output, const Shape& kernel);

}  // namespace onnxtrain
