// Expressions, and the leaves that they start from.

#ifndef ATTN_DSL_EXPR_H
#define ATTN_DSL_EXPR_H

#include "attn/DSL/Dag.h"

#include <array>
#include <limits>
#include <type_traits>

namespace attn::dsl {

template <Type T>
class Expr;

inline constexpr double infinity = std::numeric_limits<double>::infinity();

namespace detail {

template <typename X>
concept Number = std::is_arithmetic_v<X>;
template <typename X>
concept Expression = std::is_base_of_v<Dag, X>;
template <typename X>
concept Operand = Number<X> || Expression<X>;

/// An optional operand that is absent.
struct None {};
template <typename X>
constexpr bool kIsNone = std::is_same_v<X, None>;

template <typename X>
constexpr Type typeOf() {
  if constexpr (Expression<X>)
    return X::kType;
  else if constexpr (std::is_same_v<X, bool>)
    return {boolean};
  else
    return {std::is_integral_v<X> ? idx : f32};
}

/// An operator cannot have a default argument to learn its caller's line. The
/// conversion of its left operand to one of these can.
template <typename X>
struct Here {
  constexpr Here(const X &value, Where where = Where::current())
      : value(value), where(where) {}

  const X &value;
  Where where;
};

template <typename X>
struct NumberHere {
  template <Number N>
    requires(std::is_integral_v<N> == std::is_integral_v<X>)
  constexpr NumberHere(N value, Where where = Where::current())
      : value(value), where(where) {}

  X value;
  Where where;
};

enum class Binary { Add, Sub, Mul, Div, Rem, Lt, Le, Gt, Ge, Eq, Ne, And, Or };

/// Elementwise.h defines these.
template <Binary Op, typename L, typename R>
constexpr auto binary(const L &lhs, const R &rhs, Where where);
template <Type T, typename... Indices>
constexpr auto read(const Expr<T> &table, const Indices &...indices);

} // namespace detail

#define ATTN_DSL_OPERATOR(sign, Name)                                          \
  template <detail::Operand R>                                                 \
  friend constexpr auto operator sign(detail::Here<Expr> lhs, const R &rhs) {  \
    return detail::binary<detail::Binary::Name>(lhs.value, rhs, lhs.where);    \
  }                                                                            \
  friend constexpr auto operator sign(detail::NumberHere<int64_t> lhs,         \
                                      const Expr &rhs) {                       \
    return detail::binary<detail::Binary::Name>(lhs.value, rhs, lhs.where);    \
  }                                                                            \
  friend constexpr auto operator sign(detail::NumberHere<double> lhs,          \
                                      const Expr &rhs) {                       \
    return detail::binary<detail::Binary::Name>(lhs.value, rhs, lhs.where);    \
  }

/// A tensor or a scalar of a graph.
template <Type T>
class Expr : public detail::Dag {
public:
  static constexpr Type kType = T;
  using Dag::Dag;

  /// One element. Each index is clamped to its dimension.
  template <detail::Operand... Indices>
  constexpr auto operator()(const Indices &...indices) const {
    return detail::read(*this, indices...);
  }

  ATTN_DSL_OPERATOR(+, Add)
  ATTN_DSL_OPERATOR(-, Sub)
  ATTN_DSL_OPERATOR(*, Mul)
  ATTN_DSL_OPERATOR(/, Div)
  ATTN_DSL_OPERATOR(%, Rem)
  ATTN_DSL_OPERATOR(<, Lt)
  ATTN_DSL_OPERATOR(<=, Le)
  ATTN_DSL_OPERATOR(>, Gt)
  ATTN_DSL_OPERATOR(>=, Ge)
  ATTN_DSL_OPERATOR(&&, And)
  ATTN_DSL_OPERATOR(||, Or)
};

#undef ATTN_DSL_OPERATOR

template <DType Element, Dim... Dims>
using Tensor = Expr<detail::tensorType<Element, Dims...>()>;
template <DType Element>
using Scalar = Expr<Type{Element}>;

namespace detail {

template <Type T, typename... Operands>
constexpr Expr<T> make(Kind kind, const char *pattern, Where where,
                       const Operands &...operands) {
  return Expr<T>({kind, &kTyping<T>, pattern, where}, operands...);
}

template <Type T, typename... Operands>
constexpr Expr<T> op(const char *pattern, Where where,
                     const Operands &...operands) {
  return make<T>(Kind::Op, pattern, where, operands...);
}

template <DType Element, typename... Operands>
constexpr Scalar<Element> numbered(Kind kind, const char *pattern, auto number,
                                   const Operands &...operands) {
  Node node = {kind, &kTyping<Type{Element}>, pattern};
  if constexpr (Element >= f16)
    node.real = number;
  else
    node.integer = number;
  require(node.real <= infinity, "a constant cannot be NaN");
  return Scalar<Element>(node, operands...);
}

} // namespace detail

/// A tensor that the caller passes, such as `input<f32, "tokens", 64>("q")`.
template <DType Element, Dim... Dims>
constexpr Tensor<Element, Dims...>
input(const char *name, detail::Where where = detail::Where::current()) {
  return detail::make<detail::tensorType<Element, Dims...>()>(
      detail::Kind::Input, name, where);
}

/// A number that the caller passes.
template <DType Element>
constexpr Scalar<Element>
scalar(const char *name, detail::Where where = detail::Where::current()) {
  return detail::make<Type{Element}>(detail::Kind::Input, name, where);
}

template <DType Element, detail::Number N>
constexpr Scalar<Element> constant(N number) {
  ATTN_DSL_CHECK(Element >= f16 || std::is_integral_v<N>,
                 "constant: an integer type needs an integer");
  return detail::numbered<Element>(detail::Kind::Op, "arith.constant # : @r",
                                   number);
}

/// A constant tensor of one dimension.
template <DType Element, detail::Number N, std::size_t Size>
constexpr auto constant(const std::array<N, Size> &numbers,
                        detail::Where where = detail::Where::current()) {
  using namespace detail;
  ATTN_DSL_CHECK(Element >= f16 || std::is_integral_v<N>,
                 "constant: an integer type needs integers");
  ATTN_DSL_CHECK(Size > 0, "constant: the array is empty");
  Dag elements = numbered<Element>(Kind::Text, "#", numbers[0]);
  for (std::size_t i = 1; i < Size; ++i)
    elements = numbered<Element>(Kind::Text, "$0, #", numbers[i], elements);
  return op<tensorType<Element, int64_t{Size}>()>(
      "arith.constant dense<[$0]> : @r", where, elements);
}

namespace detail {

template <int Axis>
constexpr auto makeCoordinate() {
  ATTN_DSL_CHECK(-kMaxRank <= Axis && Axis < 0,
                 "a coordinate's axis counts from the end: -1 is the last");
  constexpr Type kType = {.dtype = idx, .varies = 1U << (-1 - Axis) % kMaxRank};
  return Expr<kType>({Kind::Coordinate, &kTyping<kType>, "", {}, Axis});
}

constexpr Scalar<idx> sizeOf(const Dag &tensor, int axis, Where where) {
  return op<Type{idx}>("tensor.dim $0, $1 : @0", where, tensor,
                       constant<idx>(tensor.root().type().positionOf(axis)));
}

constexpr int findAxis(const Type &type, const Dim &axis) {
  if (!axis.isNamed())
    return axis.size;
  int position = 0;
  while (position < type.rank && type[position] != axis)
    ++position;
  return position;
}

} // namespace detail

/// An element's position along an axis of the tensor that it is combined with.
template <int Axis>
inline constexpr auto coordinate = detail::makeCoordinate<Axis>();

/// The coordinates of a score in `[batch, head, query, key]`.
inline constexpr auto batch = coordinate<-4>;
inline constexpr auto head = coordinate<-3>;
inline constexpr auto query = coordinate<-2>;
inline constexpr auto key = coordinate<-1>;

/// A dimension's size, as in `size<"keys">(k)` or `size<-2>(k)`.
template <Dim Axis, Type T>
constexpr Scalar<idx> size(const Expr<T> &tensor,
                           detail::Where where = detail::Where::current()) {
  constexpr int kAxis = detail::findAxis(T, Axis);
  ATTN_DSL_CHECK(T.has(kAxis), "size: the tensor has no such dimension");
  return detail::sizeOf(tensor, kAxis, where);
}

} // namespace attn::dsl

#endif // ATTN_DSL_EXPR_H
