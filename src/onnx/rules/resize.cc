#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "onnx/node.h"
#include "ops/blend.h"
#include "ops/checks.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/interpolate.h"
#include "ops/movement.h"
#include "ops/reduce.h"
#include "ops/window.h"

// Resize and Upsample, one axis after another.
namespace onnxtrain {
namespace {

using namespace ops;

// An exact ratio, so that sizes stay symbolic and a coordinate that is whole comes out whole.
struct Scale {
  Dim numerator, denominator;

  bool shrinks() const { return holds_less(numerator, denominator); }
};

struct ResizedAxis {
  int64_t axis;
  Dim input, output;
  Scale scale;
  Value crop_start, crop_end;  // Only for tf_crop_and_resize.
};

ResizedAxis scaled_by(int64_t axis, Dim input, double factor) {
  if (!(factor >= 0x1p-20 && factor <= 0x1p20)) {
    fail("the scale of axis {} is {}, but must be from 2^-20 to 2^20", axis, factor);
  }
  int64_t denominator = 1;
  double numerator = static_cast<float>(factor);
  while (numerator != std::floor(numerator)) {
    numerator *= 2;
    denominator *= 2;
  }
  const Scale scale{static_cast<int64_t>(numerator), denominator};
  constexpr int64_t kLargestSimpleDenominator = 256;
  if (denominator <= kLargestSimpleDenominator) {
    return {axis, input, floor_div(input * scale.numerator, denominator), scale};
  }
  // A scale such as 0.7 was rounded. A float32 product rounds 10 times it back to 7.
  const float output = static_cast<float>(input.pin()) * static_cast<float>(factor);
  return {axis, input, static_cast<int64_t>(output), scale};
}

void keep_aspect_ratio(std::vector<ResizedAxis>& axes, bool not_larger) {
  Scale common = axes[0].scale;
  for (const ResizedAxis& axis : axes) {
    const bool smaller = holds_less(axis.scale.numerator * common.denominator,
                                    common.numerator * axis.scale.denominator);
    if (smaller == not_larger) common = axis.scale;
  }
  for (ResizedAxis& axis : axes) {
    axis.scale = common;
    axis.output =
        floor_div(axis.input * common.numerator * 2 + common.denominator, common.denominator * 2);
  }
}

class Resizer {
 public:
  explicit Resizer(const OnnxNode& node)
      : node_(node),
        modern_(node.opset() >= 11),
        mode_(node.choice("mode", {"nearest", "linear", "cubic", "bilinear"})),
        transformation_(modern_ ? node.choice("coordinate_transformation_mode",
                                              {"half_pixel", "half_pixel_symmetric",
                                               "pytorch_half_pixel", "align_corners", "asymmetric",
                                               "tf_crop_and_resize", "tf_half_pixel_for_nn"})
                                : "asymmetric"),
        zero_(scalar(node.graph(), 0, DType::kFloat64)) {}

  Value run() const {
    Value x = node_.input(0);
    const std::vector<ResizedAxis> axes = changed_axes();
    const bool image = x.rank() > 2 && std::ranges::all_of(axes, [](const ResizedAxis& resized) {
                         return resized.axis > 1;
                       });
    if (image) x = channels_last(x);
    const DType dtype = x.dtype();
    const bool rounds = !is_float(dtype) && mode_ != "nearest";
    if (rounds) x = cast(x, DType::kFloat64);
    for (const ResizedAxis& axis : axes) x = resize(x, axis, image ? axis.axis - 1 : axis.axis);
    if (rounds) x = cast(saturated(round(x), dtype), dtype);
    return image ? channels_first(x) : x;
  }

 private:
  // Cubic interpolation overshoots, which must not wrap around.
  static Value saturated(Value x, DType dtype) {
    const int bits = static_cast<int>(size_of(dtype)) * 8 - (is_unsigned(dtype) ? 0 : 1);
    const double limit = std::ldexp(1, bits);
    return minimum(maximum(x, is_unsigned(dtype) ? 0 : -limit),
                   std::floor(std::nextafter(limit, 0)));
  }

  bool given(int index) const { return node_.has_input(index) && !node_.input(index).size().is(0); }

  std::vector<ResizedAxis> listed_axes() const {
    const Value x = node_.input(0);
    const Shape axes = node_.ints("axes", axis_range(0, x.rank()));
    const int scales_input = modern_ ? 2 : 1;
    const bool by_sizes = modern_ && given(3);
    const std::vector<double> scales =
        given(scales_input) ? node_.floats_input(scales_input) : node_.reals("scales");
    const Dims sizes = by_sizes ? node_.sizes_input(3) : Dims();
    if (scales.size() + sizes.size() != axes.size() || (by_sizes && !scales.empty())) {
      fail("needs either {0} scales or {0} sizes, but got {1} and {2}", axes.size(), scales.size(),
           sizes.size());
    }
    std::vector<ResizedAxis> result;
    for (size_t i = 0; i < axes.size(); ++i) {
      const int64_t axis = checked_axis(axes[i], x.rank());
      if (std::ranges::count(result, axis, &ResizedAxis::axis) > 0)
        fail("axis {} is listed twice", axis);
      result.push_back(by_sizes ? ResizedAxis{axis, x.dim(axis), sizes[i], {sizes[i], x.dim(axis)}}
                                : scaled_by(axis, x.dim(axis), scales[i]));
    }
    const std::string policy =
        node_.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
    if (by_sizes && policy != "stretch") {
      if (holds_equal(x.size(), 0)) fail("an empty input has no aspect ratio to keep");
      keep_aspect_ratio(result, policy == "not_larger");
    }
    return result;
  }

  // In the order that does the least work: shrink from the front, then enlarge from the back.
  std::vector<ResizedAxis> changed_axes() const {
    std::vector<ResizedAxis> axes = listed_axes();
    if (transformation_ == "tf_crop_and_resize" && given(1)) add_crops(axes);
    std::erase_if(axes, [](const ResizedAxis& axis) {
      return !axis.crop_start && holds_equal(axis.scale.numerator, axis.scale.denominator);
    });
    std::ranges::sort(axes, {}, [&](const ResizedAxis& axis) {
      return axis.output.hint() < axis.input.hint() ? axis.axis - kMaxRank * 2 : -axis.axis;
    });
    return axes;
  }

  void add_crops(std::vector<ResizedAxis>& axes) const {
    const Value region = cast(node_.input(1), DType::kFloat64);
    const int64_t count = std::ssize(axes);
    require_shape(region, {2 * count}, "a region");
    for (int64_t i = 0; i < count; ++i) {
      axes[i].crop_start = slice_axis(region, 0, i, 1);
      axes[i].crop_end = slice_axis(region, 0, count + i, 1);
    }
  }

  Value number(Dim size) const { return size_like(zero_, size); }

  // Where in the input each output element lies.
  Value coordinates(const ResizedAxis& axis) const {
    const Value index = count_like(zero_, axis.output);
    const auto unscaled = [&](Value place) {
      return place * number(axis.scale.denominator) / number(axis.scale.numerator);
    };
    if (transformation_ == "asymmetric") return unscaled(index);
    if (transformation_ == "tf_half_pixel_for_nn") return unscaled(index + 0.5);
    if (transformation_ == "half_pixel_symmetric") {
      return unscaled(index + 0.5 - number(axis.output) / 2) + number(axis.input - 1) / 2;
    }
    if (transformation_ == "pytorch_half_pixel" && holds_equal(axis.output, 1)) return index;
    if (transformation_.ends_with("half_pixel")) return unscaled(index + 0.5) - 0.5;
    const Value last = number(axis.input - 1);
    const Value aligned = index * last / number(max(axis.output - 1, 1));
    if (transformation_ == "align_corners") return aligned;
    const Value along = holds_equal(axis.output, 1) ? index + last / 2 : aligned;
    return axis.crop_start ? axis.crop_start * last + along * (axis.crop_end - axis.crop_start)
                           : along;
  }

  Value nearest(Value coordinates, const ResizedAxis& axis) const {
    // As with the size: 11 / 1.1 is meant to be 10, and in float32 it is.
    const bool rounded_scale = !identical(axis.scale.denominator, axis.input);
    const Value x = rounded_scale ? cast(coordinates, DType::kFloat32) : coordinates;
    const std::string rule =
        modern_ ? node_.choice("nearest_mode",
                               {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"})
        : axis.scale.shrinks() ? "ceil"
                               : "floor";
    if (rule == "round_prefer_floor") return -floor(0.5 - x);
    if (rule == "round_prefer_ceil") return floor(x + 0.5);
    return rule == "floor" ? floor(x) : -floor(-x);
  }

  Taps taps(Value coordinates, const ResizedAxis& axis) const {
    const bool cubic = mode_ == "cubic";
    const double slope = node_.real("cubic_coeff_a", -0.75);
    if (!node_.flag("antialias") || !axis.scale.shrinks()) {
      return cubic ? cubic_taps(coordinates, slope) : linear_taps(coordinates);
    }
    // The kernel is stretched to cover all the inputs that fall on one output.
    const auto [numerator, denominator] = axis.scale;
    const Value places =
        places_around(coordinates, ceil_div(denominator * (cubic ? 2 : 1), numerator));
    const Value distance = abs(places - coordinates) * number(numerator) / number(denominator);
    return {places, cubic ? cubic_weight(distance, slope) : relu(1 - distance)};
  }

  Value interpolated(Value x, Value coordinates, const ResizedAxis& axis, int64_t along) const {
    if (mode_ == "nearest") {
      return gather(x, clamped_indices(nearest(coordinates, axis), axis.input), along);
    }
    Taps chosen = taps(coordinates, axis);
    if (node_.flag("exclude_outside")) chosen = with_zeros_outside(chosen, axis.input);
    const Value total = reduce_sum(chosen.weights, {0});
    const Value weights = chosen.weights / where(equal(total, 0), 1, total);
    return blend(x, clamped_indices(chosen.places, axis.input), cast(weights, x.dtype()), along);
  }

  // `along` is where the axis is in `x`.
  Value resize(Value x, const ResizedAxis& axis, int64_t along) const {
    if (holds_less(axis.output, 0))
      fail("axis {} cannot have size {}", axis.axis, axis.output.hint());
    if (holds_equal(axis.output, 0)) return slice_axis(x, along, 0, 0);
    const Value places = coordinates(axis);
    const Value y = interpolated(x, places, axis, along);
    if (!axis.crop_start) return y;
    Dims shape(x.rank(), 1);
    shape[along] = axis.output;
    return where(reshape(is_inside(places, axis.input), shape), y,
                 node_.real("extrapolation_value", 0));
  }

  const OnnxNode& node_;
  bool modern_;  // Before opset 11 there were only scales, and one way to place the outputs.
  std::string mode_, transformation_;
  Value zero_;  // Of the type that coordinates are computed in.
};

Results lower_resize(const OnnxNode& node) { return {Resizer(node).run()}; }

const bool kAdded = add_lowerings({
    {"Resize", lower_resize},
    {"Upsample", lower_resize},
});

}  // namespace
}  // namespace onnxtrain
