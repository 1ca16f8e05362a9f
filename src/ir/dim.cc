#include "ir/dim.h"

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <tuple>

#include "base/error.h"
#include "base/shape.h"
#include "ir/dim_parts.h"

namespace onnxtrain {
namespace {

using Kind = SizeFormula::Kind;

// A polynomial in normal form: sorted ids of factors, to their coefficient. No factor is a sum.
using Factors = std::vector<int>;
using Terms = std::map<Factors, int64_t>;

// A dimension's identity: an expression's id and 0, or -1 and a constant.
using Key = std::pair<int, int64_t>;

}  // namespace

// Equal expressions are one object, so sizes are identical exactly when their pointers are.
struct Expression {
  Axes::Table* table = nullptr;
  int id = 0;
  Kind kind = Kind::kAxis;
  int64_t hint = 0;
  std::string name;  // kAxis
  Terms terms;       // kSum
  Dim left, right;   // The other kinds
};

struct Axes::Table {
  struct Guard {
    Key left, right;
    bool is_less;  // Otherwise the test is equality.
    bool outcome;
    auto operator<=>(const Guard&) const = default;
  };

  Dim add(Expression expression) {
    expression.table = this;
    expression.id = static_cast<int>(expressions.size());
    return Dim(expressions.emplace_back(std::move(expression)));
  }

  std::deque<Expression> expressions;  // Each comes after its operands.
  Dims axes;
  std::map<Terms, Dim> sums;
  std::map<std::tuple<Kind, Key, Key>, Dim> calls;
  std::set<Guard> guards;
};

namespace {

int64_t checked_add(int64_t a, int64_t b) {
  if (__builtin_add_overflow(a, b, &a)) fail("a size is too large for 64 bits");
  return a;
}

int64_t checked_multiply(int64_t a, int64_t b) {
  if (__builtin_mul_overflow(a, b, &a)) fail("a size is too large for 64 bits");
  return a;
}

Key key_of(Dim dim) {
  return dim.is_constant() ? Key{-1, dim.hint()} : Key{dim.expression()->id, 0};
}

Axes::Table& table_of(Dim a, Dim b) { return *(a.is_constant() ? b : a).expression()->table; }

Terms terms_of(Dim dim) {
  if (dim.is_constant()) return dim.is(0) ? Terms{} : Terms{{{}, dim.hint()}};
  const Expression& expression = *dim.expression();
  return expression.kind == Kind::kSum ? expression.terms : Terms{{{expression.id}, 1}};
}

template <class ValueOf>
int64_t evaluate(const Terms& terms, const ValueOf& value_of) {
  int64_t sum = 0;
  for (const auto& [factors, coefficient] : terms) {
    int64_t term = coefficient;
    for (const int id : factors) term = checked_multiply(term, value_of(id));
    sum = checked_add(sum, term);
  }
  return sum;
}

int64_t evaluate(Kind kind, int64_t a, int64_t b) {
  if (kind != Kind::kFloorDiv) return kind == Kind::kMin ? std::min(a, b) : std::max(a, b);
  if (b == 0) fail("a size is divided by zero");
  return b == -1 ? checked_multiply(a, -1) : floor_div(a, b);
}

Dim from_terms(Axes::Table& table, Terms terms) {
  std::erase_if(terms, [](const auto& term) { return term.second == 0; });
  if (terms.empty()) return 0;
  if (terms.size() == 1) {
    const auto& [factors, coefficient] = *terms.begin();
    if (factors.empty()) return coefficient;
    if (factors.size() == 1 && coefficient == 1) return Dim(table.expressions[factors[0]]);
  }
  if (const auto known = table.sums.find(terms); known != table.sums.end()) return known->second;
  const int64_t hint = evaluate(terms, [&](int id) { return table.expressions[id].hint; });
  return table.sums[terms] = table.add({.kind = Kind::kSum, .hint = hint, .terms = terms});
}

Dim call(Kind kind, Dim a, Dim b) {
  const int64_t hint = evaluate(kind, a.hint(), b.hint());
  if (a.is_constant() && b.is_constant()) return hint;
  Axes::Table& table = table_of(a, b);
  const auto [entry, is_new] = table.calls.try_emplace({kind, key_of(a), key_of(b)});
  if (is_new) entry->second = table.add({.kind = kind, .hint = hint, .left = a, .right = b});
  return entry->second;
}

Dim extremum(Kind kind, Dim a, Dim b) {
  if (identical(a, b)) return a;
  return key_of(a) < key_of(b) ? call(kind, a, b) : call(kind, b, a);
}

// `terms` over one term, for those of them that it divides. The others stay in `terms`.
Terms take_multiples(Terms& terms, const Factors& divisor, int64_t divisor_coefficient) {
  Terms quotient;
  std::erase_if(terms, [&](const auto& term) {
    const auto& [factors, coefficient] = term;
    if (coefficient % divisor_coefficient != 0 || !std::ranges::includes(factors, divisor)) {
      return false;
    }
    Factors rest;
    std::ranges::set_difference(factors, divisor, std::back_inserter(rest));
    quotient[rest] = coefficient / divisor_coefficient;
    return true;
  });
  return quotient;
}

bool guarded(Dim a, Dim b, bool is_less) {
  const bool outcome = is_less ? a.hint() < b.hint() : a.hint() == b.hint();
  if (!identical(a, b) && !(a.is_constant() && b.is_constant())) {
    table_of(a, b).guards.insert({key_of(a), key_of(b), is_less, outcome});
  }
  return outcome;
}

std::string sum_to_string(const Expression& sum) {
  std::vector<std::string> terms;
  for (auto term = sum.terms.rbegin(); term != sum.terms.rend(); ++term) {
    std::vector<std::string> parts;
    for (const int id : term->first) parts.push_back(to_string(Dim(sum.table->expressions[id])));
    if (term->second != 1 || parts.empty()) parts.push_back(std::to_string(term->second));
    terms.push_back(join(parts, "*"));
  }
  return join(terms, " + ");
}

}  // namespace

Dim::Dim(const Expression& expression) : value_(expression.hint), expression_(&expression) {}

int64_t Dim::pin() const {
  holds_equal(*this, value_);
  return value_;
}

Dim operator+(Dim a, Dim b) {
  if (a.is_constant() && b.is_constant()) return checked_add(a.hint(), b.hint());
  if (a.is(0) || b.is(0)) return a.is(0) ? b : a;
  Terms sum = terms_of(a);
  for (const auto& [factors, coefficient] : terms_of(b)) {
    sum[factors] = checked_add(sum[factors], coefficient);
  }
  return from_terms(table_of(a, b), std::move(sum));
}

Dim operator-(Dim a, Dim b) { return a + b * -1; }

Dim operator*(Dim a, Dim b) {
  if (a.is_constant() && b.is_constant()) return checked_multiply(a.hint(), b.hint());
  if (a.is(1) || b.is(1)) return a.is(1) ? b : a;
  Terms result;
  const Terms right = terms_of(b);
  for (const auto& [a_factors, a_coefficient] : terms_of(a)) {
    for (const auto& [b_factors, b_coefficient] : right) {
      Factors factors;
      std::ranges::merge(a_factors, b_factors, std::back_inserter(factors));
      int64_t& coefficient = result[factors];
      coefficient = checked_add(coefficient, checked_multiply(a_coefficient, b_coefficient));
    }
  }
  return from_terms(table_of(a, b), std::move(result));
}

Dim floor_div(Dim a, Dim b) {
  if (b.is(1)) return a;
  if (b.is(0) || (a.is_constant() && b.is_constant())) return call(Kind::kFloorDiv, a, b);
  if (holds_equal(b, 0)) fail("a size is divided by zero");
  const Terms divisor = terms_of(b);
  // The quotient by one term of the divisor is the whole quotient if it multiplies back exactly.
  Terms remainder = terms_of(a);
  const auto& [factors, coefficient] = *std::ranges::max_element(
      divisor, {}, [](const auto& term) { return std::pair(term.first.size(), term.first); });
  Axes::Table& table = table_of(a, b);
  const Dim quotient = from_terms(table, take_multiples(remainder, factors, coefficient));
  const Dim rest = a - quotient * b;
  return rest.is(0) ? quotient : quotient + call(Kind::kFloorDiv, rest, b);
}

Dim ceil_div(Dim a, Dim b) { return floor_div(a + b - 1, b); }

Dim min(Dim a, Dim b) { return extremum(Kind::kMin, a, b); }

Dim max(Dim a, Dim b) { return extremum(Kind::kMax, a, b); }

Dim product(std::span<const Dim> dims) {
  Dim result = 1;
  for (const Dim dim : dims) result = result * dim;
  return result;
}

bool identical(Dim a, Dim b) { return a.expression() == b.expression() && a.hint() == b.hint(); }

bool identical(const Dims& a, const Dims& b) {
  return std::ranges::equal(a, b, [](Dim x, Dim y) { return identical(x, y); });
}

bool holds_equal(Dim a, Dim b) { return guarded(a, b, /*is_less=*/false); }

bool holds_equal(const Dims& a, const Dims& b) {
  return std::ranges::equal(a, b, [](Dim x, Dim y) { return holds_equal(x, y); });
}

bool holds_less(Dim a, Dim b) { return guarded(a, b, /*is_less=*/true); }

Dims to_dims(const Shape& shape) { return {shape.begin(), shape.end()}; }

Shape hints(const Dims& dims) { return Binding()(dims); }

Shape pin(const Dims& dims) {
  for (const Dim dim : dims) dim.pin();
  return hints(dims);
}

std::string to_string(Dim dim) {
  if (dim.is_constant()) return std::to_string(dim.hint());
  const Expression& expression = *dim.expression();
  if (expression.kind == Kind::kAxis) return expression.name;
  if (expression.kind == Kind::kSum) return sum_to_string(expression);
  const char* name = expression.kind == Kind::kFloorDiv ? "div"
                     : expression.kind == Kind::kMin    ? "min"
                                                        : "max";
  return text("{}({}, {})", name, to_string(expression.left), to_string(expression.right));
}

std::string to_string(const Dims& dims) {
  std::vector<std::string> parts;
  for (const Dim dim : dims) {
    const bool named = !dim.is_constant() && dim.expression()->kind == Kind::kAxis;
    parts.push_back(text("{}{}", named ? to_string(dim) + "=" : "", dim.hint()));
  }
  return text("[{}]", join(parts));
}

SizeFormula formula_of(Dim dim) {
  const Expression& expression = *dim.expression();
  SizeFormula formula{expression.kind, {}, expression.left, expression.right};
  for (const auto& [factors, coefficient] : expression.terms) {
    formula.terms.push_back({coefficient});
    for (const int id : factors)
      formula.terms.back().factors.emplace_back(expression.table->expressions[id]);
  }
  return formula;
}

std::vector<SizeGuard> take_guards(Dim member) {
  if (member.is_constant()) return {};
  Axes::Table& table = *member.expression()->table;
  const auto dim_of = [&](Key key) {
    return key.first < 0 ? Dim(key.second) : Dim(table.expressions[key.first]);
  };
  std::vector<SizeGuard> guards;
  for (const Axes::Table::Guard& guard : std::exchange(table.guards, {}))
    guards.push_back({dim_of(guard.left), dim_of(guard.right), guard.is_less, guard.outcome});
  return guards;
}

int64_t Binding::operator()(Dim dim) const {
  return dim.is_constant() || values_.empty() ? dim.hint() : values_[dim.expression()->id];
}

Shape Binding::operator()(const Dims& dims) const {
  Shape shape(dims.size());
  std::ranges::transform(dims, shape.begin(), [this](Dim dim) { return (*this)(dim); });
  return shape;
}

Axes::Axes() : table_(std::make_unique<Table>()) {}

Axes::~Axes() = default;

Dim Axes::add(std::string name, int64_t size) {
  return table_->axes.emplace_back(
      table_->add({.kind = Kind::kAxis, .hint = size, .name = std::move(name)}));
}

bool Axes::is_axis(Dim dim, size_t position) const {
  return position < table_->axes.size() && identical(dim, table_->axes[position]);
}

std::optional<Binding> Axes::bind(std::span<const int64_t> sizes) const {
  std::vector<int64_t> values;
  values.reserve(table_->expressions.size());
  const auto number = [&](Key key) { return key.first < 0 ? key.second : values[key.first]; };
  auto next_size = sizes.begin();
  for (const Expression& expression : table_->expressions) {
    if (expression.kind == Kind::kAxis) {
      if (*next_size < 1) return std::nullopt;
      values.push_back(*next_size++);
    } else if (expression.kind == Kind::kSum) {
      values.push_back(evaluate(expression.terms, [&](int id) { return values[id]; }));
    } else {
      const int64_t right = number(key_of(expression.right));
      if (expression.kind == Kind::kFloorDiv && right == 0) return std::nullopt;
      values.push_back(evaluate(expression.kind, number(key_of(expression.left)), right));
    }
  }
  for (const Table::Guard& guard : table_->guards) {
    const int64_t left = number(guard.left);
    const int64_t right = number(guard.right);
    if ((guard.is_less ? left < right : left == right) != guard.outcome) return std::nullopt;
  }
  return Binding(std::move(values));
}

}  // namespace onnxtrain
