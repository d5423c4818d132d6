// The ops of attention itself. dialect/Spec.md gives their meaning.

#ifndef ATTN_DSL_ATTENTION_H
#define ATTN_DSL_ATTENTION_H

#include "attn/DSL/Elementwise.h"

namespace attn::dsl {
namespace detail {

/// The operand of `tensor` if that exchanges the last two dimensions.
constexpr Use untransposed(const Dag &tensor) {
  Node node = tensor.root();
  int last = node.type().rank - 1;
  return node.kind == Kind::Transpose &&
                 node.number == (last - 1) * kMaxRank + last
             ? Use(tensor).operand(0)
             : Use();
}

} // namespace detail

/// Exchanges two dimensions, by default the last two.
template <int A = -2, int B = -1, Type T>
constexpr auto transpose(const Expr<T> &x,
                         detail::Where where = detail::Where::current()) {
  using namespace detail;
  ATTN_DSL_CHECK(T.has(A) && T.has(B),
                 "transpose: the tensor lacks one of the two dimensions");
  constexpr Type kResult = T.with(A, T[B]).with(B, T[A]);
  auto [low, high] = std::minmax({T.positionOf(A), T.positionOf(B)});
  return Expr<kResult>({Kind::Transpose, &kTyping<kResult>, "",
                        Origin(where, isMasked(x)), low * kMaxRank + high},
                       x);
}

/// Lets the right side of a product have fewer heads than the left.
inline constexpr struct Grouped {
} grouped;

namespace detail {

template <DType Element, bool IsGrouped, Type L, Type R>
constexpr auto matmul(const Expr<L> &lhs, const Expr<R> &rhs, Where where) {
  ATTN_DSL_CHECK(
      L.isFloatTensor(2) && R.isFloatTensor(2),
      "matmul: each operand must be a tensor of floats with at least "
      "two dimensions");
  ATTN_DSL_CHECK(Element >= f16, "matmul: the result must be of floats");
  ATTN_DSL_CHECK(L[-1] == R[-2] || L[-1] != R[-1],
                 "matmul: the left operand's last size differs from the right "
                 "operand's second to last; is a transpose missing?");
  ATTN_DSL_CHECK_SIZES(L[-1] == R[-2] || L[-1] == R[-1], L, R,
                       "matmul: the left operand's last size differs, in name "
                       "or number, from the right operand's second to last");
  ATTN_DSL_CHECK(!IsGrouped ||
                     (L.rank > 2 && R.rank > 2 && divides(R[-3], L[-3])),
                 "matmul: with grouped, the right operand's number of heads "
                 "must divide the left operand's");
  constexpr Type kLeft = L.withoutLast(2);
  constexpr Type kRight = (IsGrouped ? R.with(-3, L[-3]) : R).withoutLast(2);
  constexpr Type kBatch = broadcast(kLeft, kRight).of(Element);
  ATTN_DSL_CHECK_SIZES(
      broadcastsTo(kRight, kBatch), kLeft, kRight,
      "matmul: the operands' batch or head sizes differ; for fewer "
      "heads on the right, pass grouped");
  constexpr Type kResult = kBatch.followedBy(L[-2]).followedBy(R[-1]);
  requireUnmasked(lhs, rhs);
  Dag flag = text(IsGrouped ? " grouped" : "");
  if (Use source = untransposed(rhs); source.position)
    return op<kResult>("attn.matmul $0, $1 transpose_rhs$2 : (@0, @1) -> @r",
                       where, lhs, source, flag);
  return op<kResult>("attn.matmul $0, $1$2 : (@0, @1) -> @r", where, lhs, rhs,
                     flag);
}

template <Type L, Type R>
constexpr DType productType() {
  ATTN_DSL_CHECK(L.dtype == R.dtype,
                 "the operands' element types differ; name the result's, as in "
                 "matmul<f32>(a, b)");
  return L.dtype;
}

} // namespace detail

template <Type L, Type R>
constexpr auto matmul(const Expr<L> &lhs, const Expr<R> &rhs,
                      detail::Where where = detail::Where::current()) {
  return detail::matmul<detail::productType<L, R>(), false>(lhs, rhs, where);
}

template <Type L, Type R>
constexpr auto matmul(const Expr<L> &lhs, const Expr<R> &rhs, Grouped,
                      detail::Where where = detail::Where::current()) {
  return detail::matmul<detail::productType<L, R>(), true>(lhs, rhs, where);
}

/// The same with the result's element type, as in `matmul<f32>(q, k)`.
template <DType Element, Type L, Type R>
constexpr auto matmul(const Expr<L> &lhs, const Expr<R> &rhs,
                      detail::Where where = detail::Where::current()) {
  return detail::matmul<Element, false>(lhs, rhs, where);
}

template <DType Element, Type L, Type R>
constexpr auto matmul(const Expr<L> &lhs, const Expr<R> &rhs, Grouped,
                      detail::Where where = detail::Where::current()) {
  return detail::matmul<Element, true>(lhs, rhs, where);
}

/// The corner in which the first or the last query meets the same key.
struct Alignment {
  const char *keyword;
};

/// Query i sees the keys up to i + `offset`.
struct CausalOffset {
  Scalar<idx> offset;
};

/// By itself, for as many queries as keys, where both alignments agree.
inline constexpr struct Causal {
  Alignment topLeft = {"top_left"}, bottomRight = {"bottom_right"};

  template <detail::Operand X>
  constexpr CausalOffset offset(const X &keys) const {
    constexpr Type kType = detail::typeOf<X>();
    ATTN_DSL_CHECK(kType.isInteger() && kType == Type{kType.dtype},
                   "causal.offset takes one integer");
    return {detail::convert<idx>(keys, {})};
  }
} causal;

namespace detail {

/// Each call checks that sizes of one name agree.
template <Type T>
constexpr Alignment alignSquare() {
  ATTN_DSL_CHECK_SIZES(T[-2] == T[-1], T, T,
                       "causal: queries and keys differ in name or number, so "
                       "choose causal.topLeft or causal.bottomRight");
  return causal.topLeft;
}

} // namespace detail

template <Type T>
constexpr Expr<T> mask(const Expr<T> &scores, Alignment alignment,
                       detail::Where where = detail::Where::current()) {
  ATTN_DSL_CHECK(T.isFloatTensor(2), "mask: the scores must be a tensor of "
                                     "floats with at least two dimensions");
  return detail::op<T>("attn.mask $0 causal $1 : @r", {where, true}, scores,
                       detail::text(alignment.keyword));
}

template <Type T>
constexpr Expr<T> mask(const Expr<T> &scores, Causal,
                       detail::Where where = detail::Where::current()) {
  return mask(scores, detail::alignSquare<T>(), where);
}

template <Type T>
constexpr Expr<T> mask(const Expr<T> &scores, const CausalOffset &rule,
                       detail::Where where = detail::Where::current()) {
  ATTN_DSL_CHECK(T.isFloatTensor(2), "mask: the scores must be a tensor of "
                                     "floats with at least two dimensions");
  return detail::op<T>("attn.mask $0 causal offset $1 : @r", {where, true},
                       scores, rule.offset);
}

/// Keeps the keys for which a boolean `rule` holds, or adds a float one. It is
/// a tensor, or an expression of coordinates such as `query - key < 128`.
template <Type T, Type R>
constexpr Expr<T> mask(const Expr<T> &scores, const Expr<R> &rule,
                       detail::Where where = detail::Where::current()) {
  using namespace detail;
  ATTN_DSL_CHECK(T.isFloatTensor(),
                 "mask: the scores must be a tensor of floats");
  ATTN_DSL_CHECK(!R.isInteger(), "mask: the rule must be a boolean, such as a "
                                 "comparison, or a float to add");
  ATTN_DSL_CHECK(
      R.varies >> T.rank == 0,
      "mask: the scores have no dimension for one of the coordinates");
  ATTN_DSL_CHECK_SIZES(
      broadcastsTo(R, T), R, T,
      "mask: the rule's shape does not broadcast to the scores'");
  auto spell = [&] {
    if constexpr (R.isFloat())
      return dsl::where(rule == -infinity, -infinity,
                        scores + cast<T.dtype>(rule, where), where);
    else
      return dsl::where(rule, scores, -infinity, where);
  };
  return withTwin(
      op<T>(R.isFloat() ? "attn.mask $0 add $1 : @0, @1"
                        : "attn.mask $0 where $1 : @0, @1",
            {where, true}, scores,
            Dag({Kind::Rule, &kTyping<R>, "", where}, rule, scores)),
      spell);
}

template <Type T>
constexpr Expr<T> softmax(const Expr<T> &scores,
                          detail::Where where = detail::Where::current()) {
  ATTN_DSL_CHECK(T.isFloatTensor(1), "softmax takes a tensor of floats");
  return detail::op<T>("attn.softmax $0 : @r", where, scores);
}

/// `sink` holds one more logit for each matrix of scores.
template <Type T, Type S>
constexpr Expr<T> softmax(const Expr<T> &scores, const Expr<S> &sink,
                          detail::Where where = detail::Where::current()) {
  ATTN_DSL_CHECK(T.isFloatTensor(2) && S.isFloatTensor(),
                 "softmax: the scores and the sink must be tensors of floats");
  ATTN_DSL_CHECK_SIZES(
      detail::broadcastsTo(S, T.withoutLast(2)), S, T,
      "softmax: the sink's shape does not broadcast to the scores' "
      "batch and heads");
  return detail::op<T>("attn.softmax $0 sink $1 : @0, @1", where, scores, sink);
}

/// `rate` is a number or a scalar, and so is `seed`.
template <Type T, detail::Operand Rate, detail::Operand Seed>
constexpr Expr<T> dropout(const Expr<T> &x, const Rate &rate, const Seed &seed,
                          detail::Where where = detail::Where::current()) {
  using namespace detail;
  constexpr Type kRate = typeOf<Rate>(), kSeed = typeOf<Seed>();
  ATTN_DSL_CHECK(T.isFloatTensor(), "dropout takes a tensor of floats");
  ATTN_DSL_CHECK(kRate == Type{kRate.dtype}, "dropout: the rate is one number");
  ATTN_DSL_CHECK(kSeed.isInteger() && kSeed == Type{kSeed.dtype},
                 "dropout: the seed is one integer");
  requireUnmasked(x);
  return op<T>("attn.dropout $0 rate $1 seed $2 : @0, @1", where, x,
               convert<f64>(rate, where), convert<i64>(seed, where));
}

/// `x`, which gradients take for a constant.
template <Type T>
constexpr Expr<T> stopGradient(const Expr<T> &x,
                               detail::Where where = detail::Where::current()) {
  ATTN_DSL_CHECK(T.isFloatTensor(), "stopGradient takes a tensor of floats");
  return detail::op<T>("attn.stop_gradient $0 : @0", where, x);
}

template <Type T>
constexpr auto logSumExp(const Expr<T> &scores,
                         detail::Where where = detail::Where::current()) {
  ATTN_DSL_CHECK(T.isFloatTensor(1), "logSumExp takes a tensor of floats");
  return detail::op<T.withoutLast(1)>("attn.logsumexp $0 : @0 -> @r", where,
                                      scores);
}

/// The result of attending to some of the keys.
template <Type T, Type S>
struct Partial {
  Expr<T> output;
  Expr<S> logSumExp;
};

template <Type T, Type S>
Partial(Expr<T>, Expr<S>) -> Partial<T, S>;

/// The result of attending to the keys of both.
template <Type T, Type S, Type U, Type V>
constexpr Partial<T, S> merge(const Partial<T, S> &a, const Partial<U, V> &b,
                              detail::Where where = detail::Where::current()) {
  using namespace detail;
  ATTN_DSL_CHECK_SIZES(T == U && S == V, T, U,
                       "merge: the two sides differ in type");
  ATTN_DSL_CHECK_SIZES(
      T.isFloatTensor(1) && S.isFloat() && S == T.withoutLast(1).of(S.dtype), T,
      S,
      "merge: a log-sum-exp has its output's shape without the last "
      "dimension");
  Dag both = Dag(
      {Kind::Pair, &kTyping<T>, "attn.merge $0, $1, $2, $3 : @0, @1", where},
      a.output, a.logSumExp, b.output, b.logSumExp);
  return {Expr<T>({Kind::Result, &kTyping<T>, "", {}, 0}, both),
          Expr<S>({Kind::Result, &kTyping<S>, "", {}, 1}, both)};
}

/// `[batch, heads, n * page size, d]`, from a cache of `[pages, heads, page
/// size, d]` and a table of `[batch, n]` page numbers.
template <Type C, Type P>
constexpr auto paged(const Expr<C> &cache, const Expr<P> &table,
                     detail::Where where = detail::Where::current()) {
  ATTN_DSL_CHECK(C.isStored() && C.rank == 4,
                 "paged: the cache must be [pages, heads, page size, d] of "
                 "floats or bytes");
  ATTN_DSL_CHECK(P.dtype == i32 && P.rank == 2,
                 "paged: the table must be [batch, n] of i32");
  return detail::op<C.with(0, P[0]).with(2, P[1] * C[2])>(
      "attn.paged $0, $1 : (@0, @1) -> @r", where, cache, table);
}

} // namespace attn::dsl

#endif // ATTN_DSL_ATTENTION_H
