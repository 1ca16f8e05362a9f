#include "base/error.h"
#include "onnx/node.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/interpolate.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/regions.h"
#include "ops/validate.h"
#include "ops/window.h"

// ONNX ops that read images at places given as data: grids of points, and boxes.
namespace onnxtrain {
namespace {

using namespace ops;

// The distance in pixels between the grid's -1 and 1.
Dim grid_span(const OnnxNode& node, Dim length) {
  return node.flag("align_corners") ? length - 1 : length;
}

// Folds whole places back into an axis, by mirrors at the grid's -1 and 1.
Value reflected(Value places, Dim length, Dim span) {
  const Value period = size_like(places, max(span * 2, 1));
  const Value phase = places - floor(places / period) * period;
  return minimum(phase, size_like(places, span + length - 1) - phase);
}

Taps grid_taps(const OnnxNode& node, Value grid, Dim length) {
  // Opset 20 dropped the "bi".
  const std::string mode =
      node.choice("mode", {"linear", "nearest", "cubic", "bilinear", "bicubic"});
  const std::string padding = node.choice("padding_mode", {"zeros", "border", "reflection"});
  const Dim span = grid_span(node, length);
  const Value x = grid * (size_like(grid, span) / 2) + size_like(grid, length - 1) / 2;
  Taps taps = mode == "nearest"         ? nearest_taps(round(x))
              : mode.ends_with("cubic") ? cubic_taps(x, -0.75)
                                        : linear_taps(x);
  if (padding == "reflection") taps.places = reflected(taps.places, length, span);
  return padding == "zeros" ? with_zeros_outside(taps, length) : taps;
}

Results lower_grid_sample(const OnnxNode& node) {
  const Value x = node.input(0);
  const Value grid = node.input(1);
  const int rank = x.rank() - 2;
  if (rank < 1 || grid.rank() != x.rank() || !holds_equal(grid.dim(-1), rank) ||
      !holds_equal(grid.dim(0), x.dim(0))) {
    fail("a grid of {} does not fit images of {}", to_string(grid.shape()), to_string(x.shape()));
  }
  std::vector<Taps> axes;
  for (int axis = 0; axis < rank; ++axis) {
    // A point lists its coordinates from the last axis to the first.
    const Value coordinate = squeeze(slice_axis(grid, -1, rank - 1 - axis, 1), {-1});
    axes.push_back(grid_taps(node, coordinate, x.dim(axis + 2)));
  }
  const Value images = channels_last(is_float(x.dtype()) ? x : cast(x, DType::kFloat64));
  return {channels_first(cast(interpolate(images, axes), x.dtype()))};
}

Results lower_affine_grid(const OnnxNode& node) {
  const Value theta = node.input(0);
  const Dims size = node.sizes_input(1);
  const int64_t rank = std::ssize(size) - 2;
  if (rank != 2 && rank != 3) fail("size is {}, but must have 4 or 5 numbers", to_string(size));
  require_shape(theta, {size[0], rank, rank + 1}, "matrices");
  Dims shape(size.begin() + 1, size.end());
  shape[0] = 1;
  Values planes;
  for (int64_t axis = rank; axis > 0; --axis) {
    const Dim length = shape[axis];
    const Value centered = count_like(theta, length) * 2 - size_like(theta, length - 1);
    Dims along(rank + 1, 1);
    along[axis] = length;
    const Value coordinate = centered / size_like(theta, max(grid_span(node, length), 1));
    planes.push_back(broadcast(reshape(coordinate, along), shape));
  }
  planes.push_back(broadcast(scalar_like(theta, 1), shape));
  // Each coordinate gets a plane of its own, which is how GridSample reads them.
  const Value points = matmul(theta, flatten(concat(planes, 0), 1));
  shape[0] = rank;
  shape.insert(shape.begin(), size[0]);
  return {channels_last(reshape(points, shape))};
}

Bins checked_bins(const Shape& counts, int64_t samples) {
  if (counts.size() != 2 || std::ranges::min(counts) < 1) {
    fail("it pools to {}, but needs a positive height and width", to_string(counts));
  }
  return {counts[0], counts[1], samples};
}

// The last four columns of the boxes, as pixels.
Value scaled_corners(const OnnxNode& node, int64_t columns) {
  const Value boxes = node.input(1);
  require_rank(boxes, 2, "boxes");
  require_shape(boxes, {boxes.dim(0), columns}, "boxes");
  return slice_axis(boxes, 1, columns - 4, 4) * node.real("spatial_scale", 1);
}

Value image_indices(Value indices, Value images) {
  return check_indices(indices, images.dim(0), {.noun = "a box's image", .wraps = false});
}

Results lower_roi_align(const OnnxNode& node) {
  constexpr int64_t kMostSamples = 1024;
  const int64_t samples = node.integer("sampling_ratio", Bins::kAboutOnePerPixel);
  if (samples > kMostSamples)
    fail("sampling_ratio is {}, but may be at most {}", samples, kMostSamples);
  const bool centered =
      node.opset() >= 16 && node.choice("coordinate_transformation_mode",
                                        {"half_pixel", "output_half_pixel"}) == "half_pixel";
  const Value corners = scaled_corners(node, 4) - (centered ? 0.5 : 0);
  const Value start = slice_axis(corners, 1, 0, 2);
  const Value extent = slice_axis(corners, 1, 2, 2) - start;
  const Value x = channels_last(node.input(0));
  // torchvision writes -1 where ONNX has 0.
  const Regions regions{
      concat({start, centered ? extent : maximum(extent, 1)}, 1), image_indices(node.input(2), x),
      checked_bins({node.integer("output_height", 1), node.integer("output_width", 1)},
                   std::max(samples, Bins::kAboutOnePerPixel))};
  const bool average = node.choice("mode", {"avg", "max"}) == "avg";
  return {channels_first(average ? region_average(x, regions) : region_max(x, regions))};
}

Results lower_max_roi_pool(const OnnxNode& node) {
  const Value exact = scaled_corners(node, 5);
  const Value corners = sign(exact) * floor(abs(exact) + 0.5);
  const Value start = slice_axis(corners, 1, 0, 2);
  const Value extent = maximum(slice_axis(corners, 1, 2, 2) - start + 1, 1);
  const Value x = channels_last(node.input(0));
  const Regions regions{concat({start, extent}, 1),
                        image_indices(squeeze(slice_axis(node.input(1), 1, 0, 1), {1}), x),
                        checked_bins(node.ints("pooled_shape"), Bins::kWholePixels)};
  return {channels_first(region_max(x, regions))};
}

const bool kAdded = add_lowerings({
    {"AffineGrid", lower_affine_grid},
    {"GridSample", lower_grid_sample},
    {"MaxRoiPool", lower_max_roi_pool},
    {"RoiAlign", lower_roi_align},
});

}  // namespace
}  // namespace onnxtrain
