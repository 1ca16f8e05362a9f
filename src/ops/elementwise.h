#pragma once

#include "ir/constants.h"
#include "ir/op.h"

// Ops that compute each element from the same element of their inputs. Inputs have one type and
// broadcast by NumPy's rule.
namespace onnxtrain {

// A value, or a number that takes the type of the value beside it.
class Operand {
 public:
  Operand(Value value) : value_(value) {}      // NOLINT(*-explicit-*)
  Operand(double number) : number_(number) {}  // NOLINT(*-explicit-*)

  Value beside(const Operand& other) const {
    return value_ ? value_ : scalar_like(other.value_, number_);
  }

 private:
  Value value_;
  double number_ = 0;
};

#define ONNXTRAIN_PARAMETERS_1 Value a
#define ONNXTRAIN_PARAMETERS_2 Operand a, Operand b

namespace ops {

#define ELEMENT_OP(Name, name, inputs, ...) \
  extern const Op& k##Name;                 \
  Value name(ONNXTRAIN_PARAMETERS_##inputs);
#include "ops/element_ops.inc"
#undef ELEMENT_OP

extern const Op& kWhere;
extern const Op& kCast;     // dtype
extern const Op& kBitCast;  // dtype

Value where(Value condition, Operand if_true, Operand if_false);
Value cast(Value x, DType dtype);
// The same bits as another type of the same width.
Value bit_cast(Value x, DType dtype);

}  // namespace ops

inline Value operator+(Operand a, Operand b) { return ops::add(a, b); }
inline Value operator-(Operand a, Operand b) { return ops::sub(a, b); }
inline Value operator*(Operand a, Operand b) { return ops::mul(a, b); }
inline Value operator/(Operand a, Operand b) { return ops::div(a, b); }
inline Value operator-(Value a) { return ops::neg(a); }

namespace ops {

// x, as a constant to the backward pass.
inline Value stop_gradient(Value x) {
  return x.graph().apply(kBitCast, {x}, {.dtype = x.dtype()})[0];
}

inline Value logical_and(Value a, Value b) { return minimum(a, b); }
inline Value logical_or(Value a, Value b) { return maximum(a, b); }
inline Value logical_not(Value a) { return equal(a, 0); }
inline Value is_nan(Value x) { return logical_not(equal(x, x)); }
inline Value is_finite(Value x) { return equal(x - x, 0); }

}  // namespace ops
}  // namespace onnxtrain
