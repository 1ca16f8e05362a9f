#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "onnxtrain/tensor.h"

namespace onnxtrain {

struct Expression;

// A size: its number in the shapes being traced, and its expression in the named axes.
//
// Dim has no comparison operators, because there are two questions. `identical` asks whether two
// sizes agree for every input. `holds_equal` and `holds_less` answer for the traced shapes and
// record a guard, so that the trace is reused only where the answer is the same.
class Dim {
 public:
  Dim(int64_t value = 0) : value_(value) {}  // NOLINT(*-explicit-*): numbers are sizes.
  explicit Dim(const Expression& expression);

  bool is_constant() const { return expression_ == nullptr; }
  bool is(int64_t constant) const { return is_constant() && value_ == constant; }
  const Expression* expression() const { return expression_; }

  // The traced number, with no guard: for messages, and for choices that only affect speed.
  int64_t hint() const { return value_; }
  // The traced number, with a guard that it stays the same.
  int64_t pin() const;

 private:
  int64_t value_;
  const Expression* expression_ = nullptr;
};

using Dims = std::vector<Dim>;

Dim operator+(Dim a, Dim b);
Dim operator-(Dim a, Dim b);
Dim operator*(Dim a, Dim b);
Dim floor_div(Dim a, Dim b);
Dim ceil_div(Dim a, Dim b);
Dim min(Dim a, Dim b);
Dim max(Dim a, Dim b);
Dim product(std::span<const Dim> dims);

bool identical(Dim a, Dim b);
bool identical(const Dims& a, const Dims& b);
bool holds_equal(Dim a, Dim b);
bool holds_equal(const Dims& a, const Dims& b);
bool holds_less(Dim a, Dim b);

Dims to_dims(const Shape& shape);
Shape hints(const Dims& dims);
Shape pin(const Dims& dims);

// "batch*2 + 1"
std::string to_string(Dim dim);
// "[batch=8, 10]"
std::string to_string(const Dims& dims);

// The numbers of all expressions for one choice of the axes' sizes.
class Binding {
 public:
  // The traced numbers.
  Binding() = default;
  explicit Binding(std::vector<int64_t> values) : values_(std::move(values)) {}

  int64_t operator()(Dim dim) const;
  Shape operator()(const Dims& dims) const;

 private:
  std::vector<int64_t> values_;
};

// The named axes of a trace, the expressions built on them and the guards that the trace assumed.
class Axes {
 public:
  Axes();
  ~Axes();
  Axes(const Axes&) = delete;
  Axes& operator=(const Axes&) = delete;

  // A named axis is never empty: trace an empty one as the constant 0.
  Dim add(std::string name, int64_t size);

  // Whether `dim` is the axis that was added at this position.
  bool is_axis(Dim dim, size_t position) const;

  // Takes a size for each axis, in the order added. Gives nothing if a guard does not hold.
  std::optional<Binding> bind(std::span<const int64_t> sizes) const;

  struct Table;

 private:
  std::unique_ptr<Table> table_;
};

}  // namespace onnxtrain
