#include "ops/checks.h"

#include "base/dtype.h"
#include "base/error.h"

namespace onnxtrain::ops {
namespace {

std::optional<Dim> broadcast_sizes(Dim a, Dim b) {
  if (b.is(1)) return a;
  if (a.is(1)) return b;
  if (holds_equal(a, b)) return a.is_constant() ? b : a;
  if (holds_equal(b, 1)) return a;
  if (holds_equal(a, 1)) return b;
  return std::nullopt;
}

}  // namespace

DType common_dtype(const Values& values) {
  for (const Value value : values) {
    if (value.dtype() != values[0].dtype()) {
      fail("needs inputs of one type, but got {} and {}", name_of(values[0].dtype()),
           name_of(value.dtype()));
    }
  }
  return values[0].dtype();
}

void require_float(Value value) {
  if (!is_float(value.dtype())) fail("needs floats, but got {}", to_string(value.type()));
}

void require_rank(Value value, int least, const char* role) {
  if (value.rank() < least) {
    fail("needs {} with at least {} axes, but got {}", role, least, to_string(value.shape()));
  }
}

void require_shape(Value value, const Dims& shape, const char* role) {
  if (!holds_equal(value.shape(), shape)) {
    fail("needs {} of shape {}, but got {}", role, to_string(shape), to_string(value.shape()));
  }
}

int64_t checked_axis(int64_t axis, int64_t rank) {
  if (axis < -rank || axis >= rank)
    fail("axis {} does not exist in a tensor of {} axes", axis, rank);
  return axis < 0 ? axis + rank : axis;
}

Dims broadcast_shapes(const Dims& a, const Dims& b) {
  const bool a_is_longer = a.size() >= b.size();
  Dims result = a_is_longer ? a : b;
  const Dims& shorter = a_is_longer ? b : a;
  const size_t added = result.size() - shorter.size();
  for (size_t axis = 0; axis < shorter.size(); ++axis) {
    const std::optional<Dim> size = broadcast_sizes(result[added + axis], shorter[axis]);
    if (!size) fail("shapes {} and {} do not broadcast", to_string(a), to_string(b));
    result[added + axis] = *size;
  }
  return result;
}

}  // namespace onnxtrain::ops
