#include "onnx/custom_size.h"

#include "base/error.h"

namespace onnxtrain {
namespace {

const std::shared_ptr<Axes>& axes_of(const Size& a, const Size& b) {
  return a.impl().axes ? a.impl().axes : b.impl().axes;
}

Size combine(const Size& a, const Size& b, Dim (*operation)(Dim, Dim)) {
  return to_size(operation(a.impl().dim, to_dim(b, axes_of(a, b))), axes_of(a, b));
}

}  // namespace

Size to_size(Dim dim, std::shared_ptr<Axes> axes) {
  if (dim.is_constant()) axes = nullptr;
  return Size(std::make_shared<const Size::Impl>(Size::Impl{dim, std::move(axes)}));
}

Dim to_dim(const Size& size, const std::shared_ptr<Axes>& axes) {
  if (size.impl().axes && size.impl().axes != axes) {
    fail("the size {} is left over from an earlier call. Make output types from the given inputs",
         size.formula());
  }
  return size.impl().dim;
}

Size::Size(int64_t value) : Size(to_size(value, nullptr)) {}

int64_t Size::value() const { return impl_->dim.pin(); }

bool Size::is_constant() const { return impl_->dim.is_constant(); }

std::string Size::formula() const { return to_string(impl_->dim); }

Size Size::operator+(const Size& other) const {
  return combine(*this, other, onnxtrain::operator+);
}

Size Size::operator-(const Size& other) const {
  return combine(*this, other, onnxtrain::operator-);
}

Size Size::operator*(const Size& other) const {
  return combine(*this, other, onnxtrain::operator*);
}

Size Size::operator/(const Size& other) const { return combine(*this, other, floor_div); }

bool Size::operator==(const Size& other) const {
  return holds_equal(impl_->dim, to_dim(other, axes_of(*this, other)));
}

bool Size::operator<(const Size& other) const {
  return holds_less(impl_->dim, to_dim(other, axes_of(*this, other)));
}

}  // namespace onnxtrain
