// Arithmetic on tensors, scalars, coordinates and plain numbers, in any mix.

#ifndef ATTN_DSL_ELEMENTWISE_H
#define ATTN_DSL_ELEMENTWISE_H

#include "attn/DSL/Expr.h"

#include <string_view>
#include <utility>

namespace attn::dsl {
namespace detail {

/// In `Type::varies`: the scalar depends on a tensor's element.
constexpr unsigned kVariesWithElement = 1U << kMaxRank;

/// An uninitialised tensor whose sizes are those of `models`, at the same axis
/// from the end.
template <Type T, typename... Models>
constexpr Expr<T> emptyLike(Where where, const Models &...models) {
  Dag sizes = list();
  for (int axis = -T.rank; axis < 0; ++axis)
    if (T[axis].isNamed())
      (void)((Models::kType[axis].isNamed() &&
              (sizes = list(sizes, sizeOf(models, axis, where)), true)) ||
             ...);
  return op<T>("tensor.empty($0) : @r", where, sizes);
}

/// What the body of a map sees of its operand number `position`.
template <Type T>
constexpr auto elementOf(const Expr<T> &operand, int position) {
  constexpr Type kElement = {.dtype = T.dtype, .varies = kVariesWithElement};
  if constexpr (T.isTensor)
    return Expr<kElement>(
        {Kind::Element, &kTyping<kElement>, "", {}, position});
  else
    return operand;
}

template <Type... Ts>
constexpr Type broadcastAll() {
  Type result = {};
  ((result = broadcast(result, Ts)), ...);
  return result;
}

/// A tensor of `function` of the operands' elements.
template <typename Function, Type... Ts>
constexpr auto mapElements(Function function, Where where,
                           const Expr<Ts> &...operands) {
  auto body = [&]<int... Positions>(std::integer_sequence<int, Positions...>) {
    return function(elementOf(operands, Positions)...);
  }(std::make_integer_sequence<int, sizeof...(Ts)>());
  constexpr Type kBody = decltype(body)::kType;
  constexpr Type kResult = broadcastAll<Ts...>().of(kBody.dtype);
  ATTN_DSL_CHECK((broadcastsTo(Ts, kResult) && ...),
                 "the operands' shapes do not broadcast: sizes line up at the "
                 "right, and must be the same or a static 1");
  ATTN_DSL_CHECK(kResult.isTensor && !kBody.isTensor &&
                     (Ts.varies | ...) < kVariesWithElement,
                 "elementwise: the function turns tensors' elements into one "
                 "scalar, and can read other tensors only by index");
  ATTN_DSL_CHECK(kBody.varies % kVariesWithElement >> kResult.rank == 0,
                 "the tensor has no dimension for one of the coordinates");
  if (where.line() == 0)
    where = body.root().where;
  return make<kResult>(Kind::Map, "", where, body,
                       emptyLike<kResult>(where, operands...), operands...);
}

/// Applies one of MLIR's elementwise ops. Those take operands of one shape, so
/// any other mix becomes a map with the op in its body.
template <DType Element, Type... Ts>
constexpr auto apply(const char *pattern, Where where,
                     const Expr<Ts> &...operands) {
  constexpr Type kResult = broadcastAll<Ts...>().of(Element);
  if constexpr (!kResult.isTensor)
    return op<Type{.dtype = Element, .varies = (Ts.varies | ...)}>(
        pattern, where, operands...);
  else if constexpr (((Ts.of(Element) == kResult) && ...))
    return op<kResult>(pattern, where, operands...);
  else
    return mapElements(
        [&](const auto &...x) { return apply<Element>(pattern, where, x...); },
        where, operands...);
}

/// `x` as a number of the type `To`. Not every pair of types has one op.
template <DType To, Type T>
constexpr auto convert(const Expr<T> &x, Where where) {
  constexpr DType kFrom = T.dtype;
  auto by = [&](const char *pattern) { return apply<To>(pattern, where, x); };
  if constexpr (kFrom == To)
    return x;
  else if constexpr ((kFrom == idx && To >= f16) ||
                     (To == idx && !T.isInteger()))
    return convert<To>(convert<i64>(x, where), where);
  else if constexpr (kFrom == idx || To == idx)
    return by("arith.index_cast $0 : @0 to @r");
  else if constexpr (kFrom == boolean)
    return by(To >= f16 ? "arith.uitofp $0 : @0 to @r"
                        : "arith.extui $0 : @0 to @r");
  else if constexpr (T.isInteger())
    return by(To >= f16    ? "arith.sitofp $0 : @0 to @r"
              : To > kFrom ? "arith.extsi $0 : @0 to @r"
                           : "arith.trunci $0 : @0 to @r");
  else if constexpr (To < f16)
    return by("arith.fptosi $0 : @0 to @r");
  else if constexpr (kFrom < f32 && To < f32)
    return convert<To>(convert<f32>(x, where), where);
  else
    return by(To > kFrom ? "arith.extf $0 : @0 to @r"
                         : "arith.truncf $0 : @0 to @r");
}

template <DType To, Number N>
constexpr Scalar<To> convert(N number, Where) {
  return constant<To>(number);
}

/// The type that two operands are computed in. A plain number takes its
/// partner's, unless that would lose its fraction.
template <typename L, typename R>
constexpr DType meet() {
  constexpr Type kLeft = typeOf<L>(), kRight = typeOf<R>();
  constexpr DType kCommon =
      Number<L> && !Number<R> && kLeft.isFloat() <= kRight.isFloat()
          ? kRight.dtype
      : Number<R> && !Number<L> && kRight.isFloat() <= kLeft.isFloat()
          ? kLeft.dtype
      : kLeft.dtype > kRight.dtype ? kLeft.dtype
                                   : kRight.dtype;
  auto converts = [](const Type &type, bool isNumber) {
    return type.dtype == kCommon ||
           (type.dtype != boolean && kCommon != boolean &&
            (isNumber ||
             (type.isInteger() && (!type.isTensor || kCommon < f16))));
  };
  ATTN_DSL_CHECK(converts(kLeft, Number<L>) && converts(kRight, Number<R>),
                 "the operands' element types differ; convert one, as in "
                 "cast<f32>(x)");
  return kCommon;
}

struct Patterns {
  const char *ofFloats, *ofIntegers;
};

constexpr Patterns kBinaryPatterns[] = {
    {"arith.addf $0, $1 : @0", "arith.addi $0, $1 : @0"},
    {"arith.subf $0, $1 : @0", "arith.subi $0, $1 : @0"},
    {"arith.mulf $0, $1 : @0", "arith.muli $0, $1 : @0"},
    {"arith.divf $0, $1 : @0", "arith.divsi $0, $1 : @0"},
    {"arith.remf $0, $1 : @0", "arith.remsi $0, $1 : @0"},
    {"arith.cmpf olt, $0, $1 : @0", "arith.cmpi slt, $0, $1 : @0"},
    {"arith.cmpf ole, $0, $1 : @0", "arith.cmpi sle, $0, $1 : @0"},
    {"arith.cmpf ogt, $0, $1 : @0", "arith.cmpi sgt, $0, $1 : @0"},
    {"arith.cmpf oge, $0, $1 : @0", "arith.cmpi sge, $0, $1 : @0"},
    {"arith.cmpf oeq, $0, $1 : @0", "arith.cmpi eq, $0, $1 : @0"},
    {"arith.cmpf une, $0, $1 : @0", "arith.cmpi ne, $0, $1 : @0"},
    {nullptr, "arith.andi $0, $1 : @0"},
    {nullptr, "arith.ori $0, $1 : @0"},
};

template <bool Compares = false, typename L, typename R>
constexpr auto combine(Patterns patterns, const L &lhs, const R &rhs,
                       Where where) {
  constexpr DType kCommon = meet<L, R>();
  return apply<(Compares ? boolean : kCommon)>(
      kCommon >= f16 ? patterns.ofFloats : patterns.ofIntegers, where,
      convert<kCommon>(lhs, where), convert<kCommon>(rhs, where));
}

/// Whether `X` can be the factor of an attn.scale of `T`.
template <typename X>
constexpr bool scales(const Type &tensor) {
  return tensor.isFloatTensor() &&
         (Number<X> || typeOf<X>() == Type{tensor.dtype});
}

template <Type T, typename X>
constexpr Expr<T> scale(const Expr<T> &tensor, const X &factor, Where where) {
  if constexpr (Number<X>)
    return op<T>("attn.scale $0 by $1 : @r", where, tensor, realText(factor));
  else
    return op<T>("attn.scale $0 by $1 : @r", where, tensor, factor);
}

constexpr bool isCoordinateOrSize(const Node &node) {
  return node.kind == Kind::Coordinate ||
         std::string_view(node.pattern).starts_with("tensor.dim ");
}

template <Binary Op, typename L, typename R>
constexpr auto binary(const L &lhs, const R &rhs, Where where) {
  using enum Binary;
  constexpr bool kOnBooleans =
      typeOf<L>().dtype == boolean && typeOf<R>().dtype == boolean;
  ATTN_DSL_CHECK(Op < And || kOnBooleans,
                 "&& and || take booleans, such as comparisons");
  ATTN_DSL_CHECK(Op >= Eq || (typeOf<L>().dtype != boolean &&
                              typeOf<R>().dtype != boolean),
                 "arithmetic takes numbers; convert a boolean with where() or "
                 "cast<f32>()");
  if constexpr ((Op == Div || Op == Rem) && Number<R>)
    require(rhs != 0, "the divisor is 0");

  if constexpr (Op == Mul && scales<R>(typeOf<L>())) {
    return scale(lhs, rhs, where);
  } else if constexpr (Op == Mul && scales<L>(typeOf<R>())) {
    return scale(rhs, lhs, where);
  } else if constexpr (Op == Div && Number<R> && typeOf<L>().isFloatTensor()) {
    return scale(lhs, 1.0 / rhs, where);
  } else {
    Patterns patterns = kBinaryPatterns[static_cast<int>(Op)];
    // Unsigned division is the cheaper, and the same where nothing is negative.
    if constexpr (Op == Div && std::is_integral_v<R>)
      if (rhs > 0 && isCoordinateOrSize(lhs.root()))
        patterns.ofIntegers = "arith.divui $0, $1 : @0";
    return combine<(Lt <= Op && Op <= Ne)>(patterns, lhs, rhs, where);
  }
}

template <Type T, typename... Indices>
constexpr auto read(const Expr<T> &table, const Indices &...indices) {
  ATTN_DSL_CHECK(T.isTensor && sizeof...(Indices) == T.rank,
                 "reading an element takes one index for each dimension");
  ATTN_DSL_CHECK(
      ((typeOf<Indices>().isInteger() && !typeOf<Indices>().isTensor) && ...),
      "an index is an integer scalar or an expression of coordinates");
  constexpr unsigned kVaries = (typeOf<Indices>().varies | ... | 0);
  return op<Type{.dtype = T.dtype, .varies = kVaries}>(
      "tensor.extract $0[$1] : @0", {}, table,
      list(convert<idx>(indices, {})...));
}

template <typename L, typename R>
concept Operands = Operand<L> && Operand<R> && !(Number<L> && Number<R>);

} // namespace detail

// C++ also tries these two with their operands swapped, which a conversion on
// one side would make ambiguous. So they take the line of what uses them.
template <typename L, typename R>
  requires detail::Operands<L, R>
constexpr auto operator==(const L &lhs, const R &rhs) {
  return detail::binary<detail::Binary::Eq>(lhs, rhs, {});
}

template <typename L, typename R>
  requires detail::Operands<L, R>
constexpr auto operator!=(const L &lhs, const R &rhs) {
  return detail::binary<detail::Binary::Ne>(lhs, rhs, {});
}

template <Type T>
constexpr Expr<T> operator!(const Expr<T> &x) {
  ATTN_DSL_CHECK(T.dtype == boolean, "! takes a boolean, such as a comparison");
  return detail::apply<boolean>("arith.xori $0, $1 : @0", {}, x,
                                constant<boolean>(true));
}

template <Type T>
constexpr Expr<T> operator-(const Expr<T> &x) {
  if constexpr (T.isFloat())
    return detail::apply<T.dtype>("arith.negf $0 : @0", {}, x);
  else
    return detail::binary<detail::Binary::Sub>(0, x, {});
}

/// One op that calls `function` on the elements of up to three tensors, as in
/// `elementwise([](auto x) { return x / (1 + exp(-x)); }, gate)`.
template <typename Function, Type... Ts>
constexpr auto elementwise(Function function, const Expr<Ts> &...tensors) {
  ATTN_DSL_CHECK(1 <= sizeof...(Ts) && sizeof...(Ts) <= 3,
                 "elementwise takes one to three tensors");
  return detail::mapElements(function, {}, tensors...);
}

/// `x` with another element type.
template <DType To, Type T>
constexpr auto cast(const Expr<T> &x,
                    detail::Where where = detail::Where::current()) {
  ATTN_DSL_CHECK(To != boolean || T.dtype == boolean,
                 "cast: to make a boolean, compare, as in x != 0");
  return detail::convert<To>(x, where);
}

template <Type T, detail::Operand A, detail::Operand B>
constexpr auto where(const Expr<T> &condition, const A &ifTrue,
                     const B &ifFalse,
                     detail::Where place = detail::Where::current()) {
  using namespace detail;
  ATTN_DSL_CHECK(T.dtype == boolean, "where: the condition must be a boolean");
  constexpr DType kCommon = meet<A, B>();
  return apply<kCommon>("arith.select $0, $1, $2 : @0, @r", place, condition,
                        convert<kCommon>(ifTrue, place),
                        convert<kCommon>(ifFalse, place));
}

template <typename L, typename R>
  requires detail::Operands<L, R>
constexpr auto minimum(const L &lhs, const R &rhs,
                       detail::Where where = detail::Where::current()) {
  return detail::combine(
      {"arith.minimumf $0, $1 : @0", "arith.minsi $0, $1 : @0"}, lhs, rhs,
      where);
}

template <typename L, typename R>
  requires detail::Operands<L, R>
constexpr auto maximum(const L &lhs, const R &rhs,
                       detail::Where where = detail::Where::current()) {
  return detail::combine(
      {"arith.maximumf $0, $1 : @0", "arith.maxsi $0, $1 : @0"}, lhs, rhs,
      where);
}

template <typename L, typename R>
  requires detail::Operands<L, R>
constexpr auto pow(const L &base, const R &exponent,
                   detail::Where where = detail::Where::current()) {
  ATTN_DSL_CHECK((detail::meet<L, R>() >= f16),
                 "pow: an operand must be a float");
  return detail::combine({"math.powf $0, $1 : @0", nullptr}, base, exponent,
                         where);
}

template <Type T>
constexpr Expr<T> abs(const Expr<T> &x,
                      detail::Where where = detail::Where::current()) {
  ATTN_DSL_CHECK(T.dtype != boolean, "abs takes a number");
  return detail::apply<T.dtype>(
      T.isFloat() ? "math.absf $0 : @0" : "math.absi $0 : @0", where, x);
}

#define ATTN_DSL_FUNCTION(name)                                                \
  template <Type T>                                                            \
  constexpr Expr<T> name(const Expr<T> &x,                                     \
                         detail::Where where = detail::Where::current()) {     \
    ATTN_DSL_CHECK(T.isFloat(), #name " takes floats; use cast<f32>(x)");      \
    return detail::apply<T.dtype>("math." #name " $0 : @0", where, x);         \
  }

ATTN_DSL_FUNCTION(ceil)
ATTN_DSL_FUNCTION(cos)
ATTN_DSL_FUNCTION(erf)
ATTN_DSL_FUNCTION(exp)
ATTN_DSL_FUNCTION(exp2)
ATTN_DSL_FUNCTION(floor)
ATTN_DSL_FUNCTION(log)
ATTN_DSL_FUNCTION(log2)
ATTN_DSL_FUNCTION(rsqrt)
ATTN_DSL_FUNCTION(sin)
ATTN_DSL_FUNCTION(sqrt)
ATTN_DSL_FUNCTION(tanh)

#undef ATTN_DSL_FUNCTION

} // namespace attn::dsl

#endif // ATTN_DSL_ELEMENTWISE_H
