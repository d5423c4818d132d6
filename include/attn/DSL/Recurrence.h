// Gated linear attention: running sums, the recurrence and its convolution.

#ifndef ATTN_DSL_RECURRENCE_H
#define ATTN_DSL_RECURRENCE_H

#include "attn/DSL/Attention.h"
#include "attn/DSL/Layers.h"

namespace attn::dsl {

struct Running {
  /// Whether an element's own term is left out.
  bool exclusive = false;
  bool reverse = false;
};

/// A result, and the state from which the next call goes on.
template <Type T, Type S>
struct Stepped {
  Expr<T> output;
  Expr<S> state;
};

struct Update {
  bool delta = false;
  double scale = 1;
};

namespace detail {

template <int Axis, Type T>
constexpr Expr<T> accumulate(const char *pattern, const Expr<T> &x, Running how,
                             Where where) {
  ATTN_DSL_CHECK(T.isTensor && T.has(Axis) && T.dtype != boolean &&
                     T.dtype != idx && !T.isFloat8(),
                 "a running sum or product takes numbers, and one of their "
                 "tensor's axes");
  return op<T>(pattern, {where, isMasked(x)}, x,
               integerText(T.positionOf(Axis)),
               text(how.exclusive ? " exclusive" : ""),
               text(how.reverse ? " reverse" : ""));
}

template <typename X>
constexpr bool isAbsentOrWithin(const Type &whole) {
  return kIsNone<X> ||
         (typeOf<X>().isFloatTensor() && broadcastsTo(typeOf<X>(), whole));
}

/// Whether each batch size of `part` may divide that of `whole`.
constexpr bool serves(const Type &part, const Type &whole) {
  for (int axis = 0; axis < whole.rank - 2; ++axis)
    if (!divides(part[axis], whole[axis]))
      return false;
  return part.isFloatTensor() && part.rank == whole.rank &&
         part[-2] == whole[-2];
}

/// `Plain` with a first size for each packed sequence, as `State` has it.
template <Type Plain, typename State, typename Sequences>
constexpr Type stateType() {
  constexpr Type kBounds = typeOf<Sequences>(), kGiven = typeOf<State>();
  ATTN_DSL_CHECK(kIsNone<Sequences> ||
                     (kBounds.rank == 1 && Plain.rank > 2 && Plain[0] == 1 &&
                      (kBounds.dtype == i32 || kBounds.dtype == i64)),
                 "packed sequences need a batch of 1, and boundaries that are "
                 "a vector of i32 or i64");
  constexpr Type kState =
      kIsNone<Sequences>
          ? Plain
          : Plain.with(0, kIsNone<State> ? kBounds[0] - 1 : kGiven[0]);
  ATTN_DSL_CHECK_SIZES(
      kIsNone<State> || (kGiven.isFloat() && kGiven.of(kState.dtype) == kState),
      kGiven, kState, "the state does not have the shape of the next one");
  return kIsNone<State> ? kState : kGiven;
}

template <Type T, Type S>
constexpr Stepped<T, S> step(const Dag &head, const Dag &types, Where where) {
  Dag both({Kind::Pair, &kTyping<T>, "$0 : ($1) -> (@r, $2)", where}, head,
           types, Dag({Kind::Text, &kTyping<S>, "@r"}));
  return {Expr<T>({Kind::Result, &kTyping<T>, "", {}, 0}, both),
          Expr<S>({Kind::Result, &kTyping<S>, "", {}, 1}, both)};
}

template <bool IsGrouped, Type Q, Type K, Type V, typename Gate, typename Beta,
          typename State, typename Sequences>
constexpr auto recur(const Expr<Q> &q, const Expr<K> &k, const Expr<V> &v,
                     Update update, const Gate &gate, const Beta &beta,
                     const State &state, const Sequences &sequences,
                     Where where) {
  ATTN_DSL_CHECK_SIZES(V.isFloatTensor(2) && serves(K, V), K, V,
                       "recurrence: the keys need the values' tokens, and "
                       "batch sizes that divide theirs");
  constexpr Type kResult = IsGrouped ? V.with(-3, Q[-3]) : V;
  ATTN_DSL_CHECK_SIZES(serves(Q, kResult) && serves(V, kResult), Q, V,
                       "recurrence: the queries need the values' tokens, and "
                       "batch sizes that divide theirs; for more heads of "
                       "queries, pass grouped");
  ATTN_DSL_CHECK_SIZES(Q[-1] == K[-1], Q, K,
                       "recurrence: queries and keys differ in width");
  ATTN_DSL_CHECK_SIZES(
      isAbsentOrWithin<Gate>(V.with(-1, K[-1])), typeOf<Gate>(), V,
      "recurrence: the gate must broadcast to [..., tokens, dk]");
  ATTN_DSL_CHECK_SIZES(isAbsentOrWithin<Beta>(V.withoutLast(1)), typeOf<Beta>(),
                       V, "recurrence: beta must broadcast to [..., tokens]");
  ATTN_DSL_REQUIRE(-infinity < update.scale && update.scale < infinity,
                   "the scale must be finite");
  requireUnmasked(q, k, v);
  constexpr Type kState =
      stateType<V.with(-2, K[-1]).of(V.dtype == f64 ? f64 : f32), State,
                Sequences>();
  Dag operands =
      text(IsGrouped ? "$0, $1, $2 grouped$3" : "$0, $1, $2$3", q, k, v,
           text("~ gate $0~~ beta $1~~ from $2~~ sequences $3~", gate, beta,
                state, sequences));
  return step<kResult, kState>(
      text("attn.recurrence $0$1 {scale = $2}",
           text(update.delta ? "delta " : ""), operands,
           realText(update.scale)),
      text("@0, @1, @2$3", q, k, v,
           text("~, @0~~, @1~~, @2~~, @3~", gate, beta, state, sequences)),
      where);
}

} // namespace detail

template <int Axis = -1, Type T>
constexpr Expr<T> cumsum(const Expr<T> &x, Running how = {},
                         detail::Where where = detail::Where::current()) {
  return detail::accumulate<Axis>("attn.cumsum $0 along $1$2$3 : @r", x, how,
                                  where);
}

template <int Axis = -1, Type T>
constexpr Expr<T> cumprod(const Expr<T> &x, Running how = {},
                          detail::Where where = detail::Where::current()) {
  return detail::accumulate<Axis>("attn.cumprod $0 along $1$2$3 : @r", x, how,
                                  where);
}

/// Attention through a state of `[..., dk, dv]`, which decays by exp(`gate`) at
/// each token. Several states may share a head of `q` and `k`.
template <Type Q, Type K, Type V, typename Gate = detail::None,
          typename Beta = detail::None, typename State = detail::None,
          typename Sequences = detail::None>
constexpr auto recurrence(const Expr<Q> &q, const Expr<K> &k, const Expr<V> &v,
                          Update update = {}, const Gate &gate = {},
                          const Beta &beta = {}, const State &state = {},
                          const Sequences &sequences = {},
                          detail::Where where = detail::Where::current()) {
  return detail::recur<false>(q, k, v, update, gate, beta, state, sequences,
                              where);
}

/// The same where several heads of `q` share a state.
template <Type Q, Type K, Type V, typename Gate = detail::None,
          typename Beta = detail::None, typename State = detail::None,
          typename Sequences = detail::None>
constexpr auto
recurrence(Grouped, const Expr<Q> &q, const Expr<K> &k, const Expr<V> &v,
           Update update = {}, const Gate &gate = {}, const Beta &beta = {},
           const State &state = {}, const Sequences &sequences = {},
           detail::Where where = detail::Where::current()) {
  return detail::recur<true>(q, k, v, update, gate, beta, state, sequences,
                             where);
}

/// Convolves each channel of `[..., tokens, channels]` with its row of
/// `[channels, taps]`. The state is `[..., channels, (taps − 1) · Dilation]`.
template <int Dilation = 1, Type X, Type W, typename Bias = detail::None,
          typename State = detail::None, typename Sequences = detail::None>
constexpr auto causalConv(const Expr<X> &x, const Expr<W> &weight,
                          const Bias &bias = {}, const State &state = {},
                          const Sequences &sequences = {},
                          detail::Where where = detail::Where::current()) {
  using namespace detail;
  ATTN_DSL_CHECK_SIZES(
      X.isFloatTensor(2) && W.isFloat() && W.rank == 2 && W[0] == X[-1] &&
          !W[1].isNamed() && W[1].size > 0 && Dilation > 0,
      X, W,
      "causalConv: the weight must be [channels, taps], with a fixed and "
      "positive number of taps and dilation");
  ATTN_DSL_CHECK_SIZES(
      kIsNone<Bias> || typeOf<Bias>().of(W.dtype) == W.withoutLast(1),
      typeOf<Bias>(), W, "causalConv: the bias must be [channels]");
  requireUnmasked(x);
  constexpr Type kState =
      stateType<X.with(-2, X[-1]).with(-1, (W[1].size - 1) * Dilation), State,
                Sequences>();
  return step<X, kState>(
      text("attn.causal_conv channels_last $0, $1$2 {dilation = $3}", x, weight,
           text("~, $0~~ from $1~~ sequences $2~", bias, state, sequences),
           integerText(Dilation)),
      text("@0, @1$2", x, weight,
           text("~, @0~~, @1~~, @2~", bias, state, sequences)),
      where);
}

} // namespace attn::dsl

#endif // ATTN_DSL_RECURRENCE_H
