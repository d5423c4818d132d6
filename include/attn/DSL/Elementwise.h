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

/// What a formula sees of an operand.
template <Type T>
constexpr auto elementOf(const Expr<T> &operand) {
  constexpr Type kElement = {.dtype = T.dtype, .varies = kVariesWithElement};
  if constexpr (T.isTensor)
    return Expr<kElement>(
        {Kind::Element, &kTyping<kElement>, "", {{}, isMasked(operand)}},
        operand);
  else
    return operand;
}

template <Type... Ts>
constexpr Type broadcastAll() {
  Type result = {};
  ((result = broadcast(result, Ts)), ...);
  return result;
}

/// The type of a formula of the type `Formula` on the elements of `Ts`.
template <Type Formula, Type... Ts>
constexpr Type mappedType() {
  constexpr Type kResult = broadcastAll<Ts...>().of(Formula.dtype);
  constexpr Type kOperands[] = {Ts...};
  ATTN_DSL_CHECK_SIZES(
      (broadcastsTo(Ts, kResult) && ...), kResult, kOperands[sizeof...(Ts) - 1],
      "the operands' shapes do not broadcast: sizes line up at the right, and "
      "must have the same name or number, or be a static 1");
  ATTN_DSL_CHECK(kResult.isTensor && !Formula.isTensor &&
                     (Ts.varies | ...) < kVariesWithElement,
                 "elementwise: the function turns tensors' elements into one "
                 "scalar, and can read other tensors only by index");
  ATTN_DSL_CHECK(Formula.varies % kVariesWithElement >> kResult.rank == 0,
                 "the tensor has no dimension for one of the coordinates");
  return kResult;
}

template <DType Element, Type... Ts>
constexpr Type appliedType() {
  constexpr Type kFormula = {.dtype = Element, .varies = (Ts.varies | ...)};
  if constexpr ((Ts.isTensor || ...))
    return mappedType<kFormula, Ts...>();
  else
    return kFormula;
}

/// Applies one of MLIR's elementwise ops.
template <DType Element, Type... Ts>
constexpr auto apply(const char *pattern, Origin origin,
                     const Expr<Ts> &...operands) {
  constexpr Type kResult = appliedType<Element, Ts...>();
  return Expr<kResult>({Kind::Elementwise, &kTyping<kResult>, pattern, origin},
                       operands...);
}

/// `tensor`, with the elementwise ops that `spell` gives for it. Those stand in
/// for it where it is broadcast along a coordinate that it depends on.
template <Type T, typename Spell>
constexpr Expr<T> withTwin(const Expr<T> &tensor, Spell spell) {
  if constexpr (T.units() == 0)
    return tensor;
  else
    return Expr<T>({Kind::Twins, &kTyping<T>, "", tensor.root().origin}, tensor,
                   spell());
}

/// `x` as a number of the type `To`. Not every pair of types has one op.
template <DType To, Type T>
constexpr auto convert(const Expr<T> &x, Where where)
    -> std::conditional_t<T.dtype == To, const Expr<T> &, Expr<T.of(To)>> {
  constexpr DType kFrom = T.dtype;
  [[maybe_unused]] auto by = [&](const char *pattern) {
    return apply<To>(pattern, {where, isMasked(x)}, x);
  };
  constexpr bool kIsIndexAndFloat =
      (kFrom == idx && To >= f16) || (To == idx && !T.isInteger());
  constexpr auto kByWayOf = T.isFloat8() || T.of(To).isFloat8() ? f32
                            : kIsIndexAndFloat                  ? i64
                                                                : To;
  if constexpr (kFrom == To) // A copy would cost as much as an op.
    return x;                // NOLINT(bugprone-return-const-ref-from-parameter)
  else if constexpr (T.isFloat8() && To >= f16)
    return by("arith.extf $0 : @0 to @r");
  else if constexpr (T.isFloat() && T.of(To).isFloat8())
    return by("arith.truncf $0 : @0 to @r");
  else if constexpr (kByWayOf != To)
    return convert<To>(convert<kByWayOf>(x, where), where);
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
  ATTN_DSL_CHECK(!kLeft.isFloat8() && !kRight.isFloat8(),
                 "fp8 is only stored; convert it, as in cast<f32>(x)");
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

template <DType Common, DType Result, typename L, typename R>
constexpr auto combineIn(Patterns patterns, const L &lhs, const R &rhs,
                         Where where, bool isMasked = false) {
  return apply<Result>(Common >= f16 ? patterns.ofFloats : patterns.ofIntegers,
                       {where, isMasked}, convert<Common>(lhs, where),
                       convert<Common>(rhs, where));
}

template <typename L, typename R>
constexpr auto combine(Patterns patterns, const L &lhs, const R &rhs,
                       Where where, bool isMasked = false) {
  constexpr DType kCommon = meet<L, R>();
  return combineIn<kCommon, kCommon>(patterns, lhs, rhs, where, isMasked);
}

/// Whether comparing in `Common` loses nothing of `operand`, if that is a plain
/// number beside a `Partner`. Beside a float it is meant to be rounded.
template <DType Common, typename Partner, typename X>
constexpr bool comparesIn(const X &operand) {
  if constexpr (!Number<X>)
    return true;
  else if constexpr (Common >= f16 && typeOf<Partner>().isInteger())
    return -0x1p24 < operand && operand < 0x1p24 &&
           static_cast<float>(operand) == operand;
  else
    return holds<Common>(operand);
}

/// The result is a boolean in any case, so a number that does not fit widens
/// its partner.
template <typename L, typename R>
constexpr auto compare(Patterns patterns, const L &lhs, const R &rhs,
                       Where where) {
  using Result = Expr<appliedType<boolean, typeOf<L>(), typeOf<R>()>()>;
  constexpr DType kCommon = meet<L, R>();
  if constexpr ((Number<L> || Number<R>) && kCommon != boolean &&
                kCommon != idx)
    if (!comparesIn<kCommon, R>(lhs) || !comparesIn<kCommon, L>(rhs))
      return Result(combineIn<(kCommon >= f16 ? f64 : i64), boolean>(
          patterns, lhs, rhs, where));
  return Result(combineIn<kCommon, boolean>(patterns, lhs, rhs, where));
}

/// Whether `X` can be the factor of an attn.scale of `T`.
template <typename X>
constexpr bool scales(const Type &tensor) {
  return tensor.isFloatTensor() &&
         (Number<X> || typeOf<X>() == Type{tensor.dtype});
}

template <Type T, typename X>
constexpr Expr<T> scale(const Expr<T> &tensor, const X &factor, Where where) {
  constexpr Patterns kProduct = kBinaryPatterns[static_cast<int>(Binary::Mul)];
  Node node = {Kind::Op, &kTyping<T>, "attn.scale $0 by $1 : @r",
               Origin(where, isMasked(tensor))};
  auto spell = [&] {
    constexpr DType kWide = T.dtype == f64 ? f64 : f32;
    return convert<T.dtype>(
        combineIn<kWide, kWide>(kProduct, tensor, factor, where), where);
  };
  if constexpr (!Number<X>) {
    return withTwin(Expr<T>(node, tensor, factor), spell);
  } else {
    node.number = encode<(T.dtype == f64 ? f64 : f32)>(factor);
    node.pattern = "attn.scale $0 by # : @r";
    if (node.number == bitsOf(infinity) || node.number == bitsOf(-infinity))
      return combine(kProduct, tensor, factor, where);
    return withTwin(Expr<T>(node, tensor), spell);
  }
}

/// Whether to multiply by a divisor's reciprocal. Kernels absorb that, but in
/// f32 41 times the reciprocal of 41 is below 1, which `floor` would show.
template <Type T>
constexpr bool dividesByScaling(const Expr<T> &tensor, double divisor) {
  bool isPowerOfTwo = bitsOf(divisor) << 12 == 0;
  if (isPowerOfTwo || T.dtype < f32)
    return true;
  // A sum of products is right only up to rounding as it is.
  for (Use use = tensor;; use = use.operand(0)) {
    std::string_view pattern = use.node().pattern;
    if (use.node().kind != Kind::Twins && !pattern.starts_with("attn.scale ") &&
        !pattern.starts_with("attn.mask "))
      return use.node().kind == Kind::Op && pattern.starts_with("attn.matmul ");
  }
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
    ATTN_DSL_REQUIRE(rhs != 0, "the divisor is 0");

  [[maybe_unused]] Patterns patterns = kBinaryPatterns[static_cast<int>(Op)];
  if constexpr (Op == Mul && scales<R>(typeOf<L>())) {
    return scale(lhs, rhs, where);
  } else if constexpr (Op == Mul && scales<L>(typeOf<R>())) {
    return scale(rhs, lhs, where);
  } else if constexpr (Lt <= Op && Op <= Ne) {
    return compare(patterns, lhs, rhs, where);
  } else if constexpr (Op == Div && Number<R> && typeOf<L>().isFloatTensor()) {
    return dividesByScaling(lhs, rhs)
               ? scale(lhs, 1.0 / rhs, where)
               : L(combine(patterns, lhs, rhs, where, isMasked(lhs)));
  } else {
    // Unsigned division is the cheaper, and the same where nothing is negative.
    if constexpr (Op == Div && std::is_integral_v<R>)
      if (Kind kind = lhs.root().kind;
          rhs > 0 && (kind == Kind::Coordinate || kind == Kind::Size))
        patterns.ofIntegers = "arith.divui $0, $1 : @0";
    return combine(patterns, lhs, rhs, where,
                   isMasked(lhs) || (Op < Div && isMasked(rhs)));
  }
}

template <Type T, typename... Indices>
constexpr auto read(const char *pattern, const Expr<T> &table,
                    const Indices &...indices) {
  ATTN_DSL_CHECK(T.isTensor && sizeof...(Indices) == T.rank,
                 "reading an element takes one index for each dimension");
  ATTN_DSL_CHECK(
      ((typeOf<Indices>().isInteger() && !typeOf<Indices>().isTensor) && ...),
      "an index is an integer scalar or an expression of coordinates");
  constexpr Type kResult = {.dtype = T.dtype,
                            .varies = (typeOf<Indices>().varies | ... | 0)};
  return Expr<kResult>(
      {Kind::Read, &kTyping<kResult>, pattern, {{}, isMasked(table)}}, table,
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
    return detail::apply<T.dtype>("arith.negf $0 : @0", {{}, isMasked(x)}, x);
  else
    return detail::binary<detail::Binary::Sub>(0, x, {});
}

/// One op that calls `function` on the elements of up to three tensors, as in
/// `elementwise([](auto x) { return x / (1 + exp(-x)); }, gate)`.
template <typename Function, Type... Ts>
constexpr auto elementwise(Function function, const Expr<Ts> &...tensors) {
  ATTN_DSL_CHECK(1 <= sizeof...(Ts) && sizeof...(Ts) <= 3,
                 "elementwise takes one to three tensors");
  using namespace detail;
  auto formula = function(elementOf(tensors)...);
  constexpr Type kResult = mappedType<decltype(formula)::kType, Ts...>();
  return Expr<kResult>(
      {Kind::Map, &kTyping<kResult>, "", formula.root().origin}, formula,
      tensors...);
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
      where, detail::isMasked(lhs) || detail::isMasked(rhs));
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
  return detail::apply<T.dtype>(T.isFloat() ? "math.absf $0 : @0"
                                            : "math.absi $0 : @0",
                                {where, isMasked(x)}, x);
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
