// Retention's decay and state, and the norms.

#ifndef ATTN_DSL_RETENTION_H
#define ATTN_DSL_RETENTION_H

#include "attn/DSL/Layers.h"

namespace attn::dsl {
namespace detail {

/// γ as the ops take it, for matrices of the type `T`.
template <Type T, Operand Gamma>
constexpr auto asGamma(const Gamma &gamma) {
  if constexpr (Number<Gamma>) {
    ATTN_DSL_REQUIRE(0 < gamma && gamma <= 1,
                     "gamma must be above 0 and at most 1");
    return constant<f64>(gamma);
  } else {
    ATTN_DSL_CHECK(
        Gamma::kType.dtype >= f32 && Gamma::kType.varies == 0,
        "gamma must be a number, a scalar or a tensor of f32 or f64");
    ATTN_DSL_CHECK_SIZES(
        broadcastsTo(Gamma::kType, T.withoutLast(2)), Gamma::kType, T,
        "gamma's shape does not broadcast to the batch and heads");
    return gamma;
  }
}

} // namespace detail

/// Multiplies each score by `gamma` to the power of its key's age, and those of
/// later keys by 0.
template <Type T, detail::Operand Gamma>
constexpr Expr<T> decay(const Expr<T> &scores, const Gamma &gamma,
                        Alignment alignment,
                        detail::Where where = detail::Where::current()) {
  using namespace detail;
  ATTN_DSL_CHECK(T.isFloatTensor(2), "decay: the scores must be a tensor of "
                                     "floats with at least two dimensions");
  return op<T>("attn.decay $0 by $1 causal $2 : @0, @1",
               {where, isMasked(scores)}, scores, asGamma<T>(gamma),
               text(alignment.keyword));
}

template <Type T, detail::Operand Gamma>
constexpr Expr<T> decay(const Expr<T> &scores, const Gamma &gamma, Causal = {},
                        detail::Where where = detail::Where::current()) {
  return decay(scores, gamma, detail::alignSquare<T>(), where);
}

/// What the tokens that made `state` add to the output for `queries`.
template <Type Q, Type S, detail::Operand Gamma>
constexpr auto readState(const Expr<Q> &queries, const Expr<S> &state,
                         const Gamma &gamma,
                         detail::Where where = detail::Where::current()) {
  using namespace detail;
  ATTN_DSL_CHECK_SIZES(
      Q.isFloatTensor(2) && S.isFloat() &&
          S.withoutLast(1).of(Q.dtype) == Q.withoutLast(2).followedBy(Q[-1]),
      Q, S,
      "readState: for queries of [..., tokens, dk] the state must be "
      "[..., dk, dv]");
  requireUnmasked(queries, state);
  return op<Q.with(-1, S[-1])>(
      "attn.read_state $0, $1 by $2 : (@0, @1, @2) -> @r", where, queries,
      state, asGamma<Q>(gamma));
}

/// The state after these tokens, starting from `state` or from zeros.
template <Type K, Type V, detail::Operand Gamma, typename State = detail::None>
constexpr auto updateState(const Expr<K> &keys, const Expr<V> &values,
                           const Gamma &gamma, const State &state = {},
                           detail::Where where = detail::Where::current()) {
  using namespace detail;
  ATTN_DSL_CHECK_SIZES(
      K.isFloatTensor(2) && V.isFloat() && V.with(-1, K[-1]).of(K.dtype) == K,
      K, V, "updateState: keys and values may differ only in width");
  constexpr DType kElement =
      kIsNone<State> ? (K.dtype == f64 ? f64 : f32) : typeOf<State>().dtype;
  constexpr Type kResult = V.with(-2, K[-1]).of(kElement);
  ATTN_DSL_CHECK_SIZES(
      kIsNone<State> || (kResult.isFloat() && typeOf<State>() == kResult),
      typeOf<State>(), kResult,
      "updateState: the state must be floats of [..., dk, dv]");
  requireUnmasked(keys, values);
  return op<kResult>(
      "attn.update_state $0, $1 by $2~ from $3~ : (@0, @1, @2~, @3~) -> @r",
      where, keys, values, asGamma<K>(gamma), state);
}

struct Norm {
  /// The equal parts that the first of the axes is cut into.
  int64_t groups = 1;
  double epsilon = 1e-5;
};

namespace detail {

template <typename X>
constexpr bool isAffine(const Type &input) {
  return kIsNone<X> ||
         (typeOf<X>().isFloatTensor() && broadcastsTo(typeOf<X>(), input));
}

template <int... Axes, Type T, typename Weight, typename Bias>
constexpr Expr<T> normalize(const char *pattern, const Expr<T> &x, Norm norm,
                            const Weight &weight, const Bias &bias,
                            Where where) {
  if constexpr (sizeof...(Axes) == 0) {
    return normalize<-1>(pattern, x, norm, weight, bias, where);
  } else {
    ATTN_DSL_CHECK(T.isFloatTensor() && (T.has(Axes) && ...) &&
                       std::popcount(((1U << T.positionOf(Axes)) | ...)) ==
                           sizeof...(Axes),
                   "a norm takes floats, and distinct axes of their tensor");
    ATTN_DSL_CHECK_SIZES(
        isAffine<Weight>(T) && isAffine<Bias>(T),
        (isAffine<Weight>(T) ? typeOf<Bias>() : typeOf<Weight>()), T,
        "a norm's weight and bias must be floats that broadcast to "
        "its input");
    ATTN_DSL_REQUIRE(norm.groups > 0 &&
                         divides(norm.groups, T[std::array{Axes...}[0]]),
                     "the number of groups does not divide the channels");
    ATTN_DSL_REQUIRE(0 <= norm.epsilon && norm.epsilon < infinity,
                     "epsilon must be finite and not negative");
    requireUnmasked(x);
    Dag groups =
        text("axes [$0] groups $1", list(integerText(T.positionOf(Axes))...),
             integerText(norm.groups));
    return Expr<T>(
        {Kind::Op, &kTyping<T>, pattern, where, bitsOf(norm.epsilon)}, x,
        groups, weight, bias);
  }
}

} // namespace detail

/// Gives each group mean 0 and variance 1. A group spans `Axes`, by default the
/// last one.
template <int... Axes, Type T, typename Weight = detail::None,
          typename Bias = detail::None>
constexpr Expr<T> groupNorm(const Expr<T> &x, Norm norm = {},
                            const Weight &weight = {}, const Bias &bias = {},
                            detail::Where where = detail::Where::current()) {
  return detail::normalize<Axes...>("attn.group_norm $0 $1~ weight($2 : @2)~~ "
                                    "bias($3 : @3)~ {epsilon = #} : @r",
                                    x, norm, weight, bias, where);
}

/// The same without subtracting the mean.
template <int... Axes, Type T, typename Weight = detail::None,
          typename Bias = detail::None>
constexpr Expr<T> rmsNorm(const Expr<T> &x, Norm norm = {},
                          const Weight &weight = {}, const Bias &bias = {},
                          detail::Where where = detail::Where::current()) {
  return detail::normalize<Axes...>("attn.group_norm rms $0 $1~ weight($2 : "
                                    "@2)~~ bias($3 : @3)~ {epsilon = #} : @r",
                                    x, norm, weight, bias, where);
}

} // namespace attn::dsl

#endif // ATTN_DSL_RETENTION_H
