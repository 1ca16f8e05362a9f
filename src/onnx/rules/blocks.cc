#include "base/error.h"
#include "onnx/node.h"
#include "ops/movement.h"
#include "ops/window.h"

// ONNX ops that trade square blocks of pixels for channels.
namespace onnxtrain {
namespace {

using namespace ops;

struct Blocks {
  Value images;  // Channels-last.
  int64_t size;
  bool channel_major;  // Whether a block's pixels are neighbours among the channels.

  explicit Blocks(const OnnxNode& node)
      : size(node.integer("blocksize")),
        channel_major(node.choice("mode", {"DCR", "CRD"}) == "CRD") {
    const Value x = node.input(0);
    if (x.rank() != 4)
      fail("needs [batch, channels, height, width], but got {}", to_string(x.shape()));
    if (size < 1 || size > 1 << 15) fail("blocksize is {}, but must be from 1 to 32768", size);
    images = channels_last(x);
  }

  // From the order of the deep array's axes to [batch, row, row in block, column, column in block,
  // channel].
  Shape spreading_order() const {
    return channel_major ? Shape{0, 1, 4, 2, 5, 3} : Shape{0, 1, 3, 2, 4, 5};
  }

  Dim divided(int axis, int64_t divisor) const {
    const Dim quotient = floor_div(images.dim(axis), divisor);
    if (!holds_equal(quotient * divisor, images.dim(axis))) {
      fail("blocks of {0}x{0} do not divide {1}", size, to_string(channels_first(images).shape()));
    }
    return quotient;
  }
};

Results lower_depth_to_space(const OnnxNode& node) {
  const Blocks blocks(node);
  const Value x = blocks.images;
  const int64_t size = blocks.size;
  const Dim channels = blocks.divided(3, size * size);
  const Shape order = blocks.spreading_order();
  const Dims spread{x.dim(0), x.dim(1), size, x.dim(2), size, channels};
  const Value y = transpose(reshape(x, permute(spread, inverse_order(order))), order);
  return {channels_first(reshape(y, {x.dim(0), x.dim(1) * size, x.dim(2) * size, channels}))};
}

Results lower_space_to_depth(const OnnxNode& node) {
  const Blocks blocks(node);
  const Value x = blocks.images;
  const int64_t size = blocks.size;
  const Dim rows = blocks.divided(1, size);
  const Dim columns = blocks.divided(2, size);
  const Value y = transpose(reshape(x, {x.dim(0), rows, size, columns, size, x.dim(3)}),
                            inverse_order(blocks.spreading_order()));
  return {channels_first(reshape(y, {x.dim(0), rows, columns, x.dim(3) * size * size}))};
}

const bool kAdded = add_lowerings({
    {"DepthToSpace", lower_depth_to_space},
    {"SpaceToDepth", lower_space_to_depth},
});

}  // namespace
}  // namespace onnxtrain
