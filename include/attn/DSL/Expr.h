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

/// Whether `number` keeps its value as an integer of the type `Element`, or
/// stays as finite as it is when rounded to such a float.
template <DType Element, Number N>
constexpr bool holds(N number) {
  ATTN_DSL_CHECK(!Type{Element}.isFloat8(),
                 "a constant cannot be fp8; cast one of f32");
  if constexpr (Element >= f16) {
    constexpr double kOverflows[] = {65520, 0x1.ffp127, 0x1.ffffffp127,
                                     infinity};
    auto real = static_cast<double>(number);
    double magnitude = real < 0 ? -real : real;
    return magnitude < kOverflows[Element - f16] || magnitude == infinity;
  } else {
    constexpr int64_t kHighest[] = {1,         INT8_MAX,  INT16_MAX,
                                    INT32_MAX, INT64_MAX, INT64_MAX};
    return std::cmp_less_equal(+number, kHighest[Element]) &&
           std::cmp_greater_equal(+number,
                                  Element == boolean ? 0 : ~kHighest[Element]);
  }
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
      : value(value), where(where) {
    if constexpr (std::is_integral_v<N>)
      ATTN_DSL_REQUIRE(holds<i64>(value),
                       "a number is too large for a 64-bit integer");
  }

  X value;
  Where where;
};

enum class Binary { Add, Sub, Mul, Div, Rem, Lt, Le, Gt, Ge, Eq, Ne, And, Or };

/// Elementwise.h defines these.
template <Binary Op, typename L, typename R>
constexpr auto binary(const L &lhs, const R &rhs, Where where);
template <Type T, typename... Indices>
constexpr auto read(const char *pattern, const Expr<T> &table,
                    const Indices &...indices);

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
  /// g++ 12 can take equal template arguments for different ones.
  template <Type Same>
    requires(Same == T)
  constexpr Expr(const Expr<Same> &other)
      : Dag(static_cast<const Dag &>(other)) {}

  /// One element. The call fails if it uses one that the tensor lacks.
  template <detail::Operand... Indices>
  constexpr auto operator()(const Indices &...indices) const {
    return detail::read("tensor.extract $0[$1] : @0", *this, indices...);
  }
  /// The same with each index clamped to its dimension.
  template <detail::Operand... Indices>
  constexpr auto clamped(const Indices &...indices) const {
    return detail::read("tensor.extract $0[$1] {attn.clamp} : @0", *this,
                        indices...);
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
constexpr Expr<T> op(const char *pattern, Origin origin,
                     const Operands &...operands) {
  return Expr<T>({Kind::Op, &kTyping<T>, pattern, origin}, operands...);
}

/// A number as a node of the type `Element` holds it.
template <DType Element, Number N>
constexpr int64_t encode(N number) {
  ATTN_DSL_REQUIRE(number == number, "a constant cannot be NaN");
  ATTN_DSL_REQUIRE(holds<Element>(number),
                   "a number is out of range for the element type that it "
                   "takes; widen the other operand, as in cast<i32>(x)");
  if constexpr (Element >= f16)
    return bitsOf(static_cast<double>(number));
  else
    return number;
}

template <typename X>
constexpr bool isMasked(const X &operand) {
  if constexpr (Expression<X>)
    return operand.root().origin.isMasked;
  else
    return false;
}

/// For the operands of an op that would turn a mask's infinities into NaN.
template <typename... Operands>
constexpr void requireUnmasked(const Operands &...operands) {
  ATTN_DSL_REQUIRE(!(isMasked(operands) || ...),
                   "use where(rule, scores, 0) or a softmax: mask() makes "
                   "hidden scores -inf, and this op would give NaN");
}

} // namespace detail

/// A tensor that the caller passes, such as `input<f32, "tokens", 64>("q")`.
template <DType Element, Dim... Dims>
constexpr Tensor<Element, Dims...>
input(const char *name, detail::Where where = detail::Where::current()) {
  using namespace detail;
  return Tensor<Element, Dims...>(
      {Kind::Input, &kTyping<tensorType<Element, Dims...>()>, name, where, -1});
}

/// One of a series, such as a weight of each layer: `("w", 3)` is named `w.3`.
template <DType Element, Dim... Dims>
constexpr Tensor<Element, Dims...>
input(const char *name, uint32_t number,
      detail::Where where = detail::Where::current()) {
  using namespace detail;
  return Tensor<Element, Dims...>({Kind::Input,
                                   &kTyping<tensorType<Element, Dims...>()>,
                                   name, where, number});
}

/// A number that the caller passes.
template <DType Element>
constexpr Scalar<Element>
scalar(const char *name, detail::Where where = detail::Where::current()) {
  using namespace detail;
  return Scalar<Element>(
      {Kind::Input, &kTyping<Type{Element}>, name, where, -1});
}

template <DType Element, detail::Number N>
constexpr Scalar<Element> constant(N number) {
  ATTN_DSL_CHECK(Element >= f16 || std::is_integral_v<N>,
                 "constant: an integer type needs an integer");
  using namespace detail;
  if constexpr (Element >= f16 || std::is_integral_v<N>)
    return Scalar<Element>({Kind::Op,
                            &kTyping<Type{Element}>,
                            "arith.constant # : @r",
                            {},
                            encode<Element>(number)});
}

/// A constant tensor of one dimension.
template <DType Element, detail::Number N, std::size_t Size>
constexpr auto constant(const std::array<N, Size> &numbers,
                        detail::Where where = detail::Where::current()) {
  using namespace detail;
  ATTN_DSL_CHECK(Element >= f16 || std::is_integral_v<N>,
                 "constant: an integer type needs integers");
  ATTN_DSL_CHECK(Size > 0, "constant: the array is empty");
  Dag elements;
  Position last = 0;
  for (N number : numbers)
    last = elements.add({Kind::Text,
                         &kTyping<Type{Element}>,
                         "~$0, ~#",
                         {},
                         encode<Element>(number),
                         last});
  return op<tensorType<Element, int64_t{Size}>()>(
      "arith.constant dense<[$0]> : @r", where, Use(elements, last));
}

namespace detail {

template <int Axis>
constexpr auto makeCoordinate() {
  ATTN_DSL_CHECK(-kMaxRank <= Axis && Axis < 0,
                 "a coordinate's axis counts from the end: -1 is the last");
  constexpr Type kType = {.dtype = idx, .varies = 1U << (-1 - Axis) % kMaxRank};
  return Expr<kType>({Kind::Coordinate, &kTyping<kType>, "", {}, Axis});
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
  ATTN_DSL_CHECK_SIZES(T.has(kAxis), T, Type{}.followedBy(Axis),
                       "size: the tensor has no such dimension");
  return Scalar<idx>({detail::Kind::Size, &detail::kTyping<Type{idx}>, "",
                      where, T.positionOf(kAxis)},
                     tensor);
}

} // namespace attn::dsl

#endif // ATTN_DSL_EXPR_H
