// What surrounds the attention in a layer.

#ifndef ATTN_DSL_LAYERS_H
#define ATTN_DSL_LAYERS_H

#include "attn/DSL/Attention.h"

namespace attn::dsl {

/// Stands for an optional operand that is left out before a later one.
inline constexpr detail::None none;

namespace detail {

/// Whether `from` has the first sizes of `to`, or static 1s in their place.
constexpr bool leads(const Type &from, const Type &to) {
  return from.rank <= to.rank &&
         broadcastsTo(from, to.withoutLast(to.rank - from.rank));
}

/// Positions as the ops take them: an index, or a tensor.
template <typename X>
constexpr decltype(auto) asPositions(const X &positions) {
  constexpr Type kType = typeOf<X>();
  ATTN_DSL_CHECK(kType.isInteger() && kType.varies == 0 &&
                     (!kType.isTensor || kType.dtype >= i32),
                 "positions are one integer, or a tensor of i32, i64 or idx");
  if constexpr (kType.isTensor)
    return positions;
  else
    return convert<idx>(positions, {});
}

} // namespace detail

/// `x` times the transpose of a weight of `[out, in]`, plus `bias`. Pass a
/// weight of `[in, out]` as `transpose(weight)`, which costs nothing.
template <Type X, Type W, typename Bias = detail::None>
constexpr auto linear(const Expr<X> &x, const Expr<W> &weight,
                      const Bias &bias = {},
                      detail::Where where = detail::Where::current()) {
  using namespace detail;
  ATTN_DSL_CHECK(X.isFloatTensor(2) && W.isFloatTensor() && W.rank == 2,
                 "linear: the input must be [..., tokens, in] and the weight "
                 "[out, in], both of floats");
  ATTN_DSL_CHECK_SIZES(X[-1] == W[1], X, W,
                       "linear: the input's width differs from "
                       "the last size of the weight, [out, in]");
  if constexpr (!kIsNone<Bias>)
    ATTN_DSL_CHECK_SIZES(
        typeOf<Bias>().isFloatTensor() && typeOf<Bias>().rank == 1 &&
            typeOf<Bias>()[0] == W[0],
        typeOf<Bias>(), W,
        "linear: the bias needs one float for each row of the weight");
  requireUnmasked(x, weight);
  Use source = untransposed(weight);
  return op<X.with(-1, W[0])>(
      source.position
          ? "attn.linear $0, $1~, $2~ transposed : (@0, @1~, @2~) -> @r"
          : "attn.linear $0, $1~, $2~ : (@0, @1~, @2~) -> @r",
      where, x, source.position ? source : Use(weight), bias);
}

/// `[..., tokens, heads * d]` as `[..., heads, tokens, d]`.
template <int64_t Heads, Type T>
constexpr auto splitHeads(const Expr<T> &x,
                          detail::Where where = detail::Where::current()) {
  using namespace detail;
  ATTN_DSL_CHECK(T.isFloatTensor(2),
                 "splitHeads takes floats of [..., tokens, width]");
  ATTN_DSL_CHECK(Heads > 0 && divides(Heads, T[-1]),
                 "splitHeads: the number of heads does not divide the width");
  constexpr Type kResult =
      T.withoutLast(2).followedBy(Heads).followedBy(T[-2]).followedBy(T[-1] /
                                                                      Heads);
  return op<kResult>("attn.split_heads $0 into $1 : @0 -> @r",
                     {where, isMasked(x)}, x, integerText(Heads));
}

/// `[..., heads, tokens, d]` as `[..., tokens, heads * d]`.
template <Type T>
constexpr auto concatHeads(const Expr<T> &x,
                           detail::Where where = detail::Where::current()) {
  ATTN_DSL_CHECK(T.isFloatTensor(3),
                 "concatHeads takes floats of [..., heads, tokens, d]");
  constexpr Type kResult =
      T.withoutLast(3).followedBy(T[-2]).followedBy(T[-3] * T[-1]);
  return detail::op<kResult>("attn.concat_heads $0 : @0 -> @r",
                             {where, isMasked(x)}, x);
}

/// How `rope` rotates, as in `halfSplit.withBase(5e5)`.
struct Rotation {
  constexpr Rotation withBase(double number) const {
    ATTN_DSL_REQUIRE(0 < number && number < infinity,
                     "rope: the base must be positive and finite");
    return {pairing, number, width};
  }
  /// Rotates only the first `channels` of each head.
  constexpr Rotation withWidth(int64_t channels) const {
    ATTN_DSL_REQUIRE(channels > 0, "rope: the width must be positive");
    return {pairing, base, channels};
  }

  const char *pairing;
  /// 0 leaves the op's default.
  double base = 0;
  int64_t width = 0;
};

/// Channel i turns with i + width / 2, or channel 2i with 2i + 1.
inline constexpr Rotation halfSplit = {"half_split"};
inline constexpr Rotation interleaved = {"interleaved"};

/// Rotary embedding. `positions` is that of the first token, or one for each.
template <Type T, typename Positions = detail::None,
          typename Frequencies = detail::None>
constexpr Expr<T> rope(const Expr<T> &x, Rotation rotation,
                       const Positions &positions = {},
                       const Frequencies &frequencies = {},
                       detail::Where where = detail::Where::current()) {
  using namespace detail;
  ATTN_DSL_CHECK(T.isFloatTensor(2), "rope takes floats of [..., tokens, d]");
  int64_t width = rotation.width ? rotation.width : T[-1].size;
  ATTN_DSL_REQUIRE(
      width > 0 && width % 2 == 0 && (T[-1].isNamed() || width <= T[-1].size),
      "rope: the width must be static, even and at most the head's");
  requireUnmasked(x);
  Dag at = list(), attributes = list();
  if constexpr (!kIsNone<Positions>) {
    constexpr Type kAt = typeOf<Positions>();
    ATTN_DSL_CHECK_SIZES(
        !kAt.isTensor || (kAt.rank > 0 && kAt[-1] == T[-2] &&
                          leads(kAt.withoutLast(1), T.withoutLast(2))),
        kAt, T, "rope: a tensor of positions is [tokens] or [batch, tokens]");
    at = text(" at($0 : @0)", asPositions(positions));
  }
  if constexpr (!kIsNone<Frequencies>) {
    constexpr Type kList = typeOf<Frequencies>();
    ATTN_DSL_CHECK(kList.isFloatTensor() && kList.rank == 1,
                   "rope: the frequencies must be floats in one dimension");
    ATTN_DSL_REQUIRE(
        rotation.base == 0 &&
            (kList[0].isNamed() || kList[0].size == width / 2),
        "rope: give one frequency for each pair, and then no base");
  }
  if (rotation.base)
    attributes = realText(rotation.base, "base = #");
  if (rotation.width)
    attributes = list(attributes, integerText(width, "width = #"));
  return op<T>("attn.rope $0 $1 : @r", where, x,
               text("$0$1~ frequencies($2 : @2)~ {$3}", text(rotation.pairing),
                    at, frequencies, attributes));
}

/// The whole of `cache`, with `rows` written from the position `at` on.
template <Type C, Type R, detail::Operand Positions>
constexpr Expr<C> append(const Expr<C> &cache, const Expr<R> &rows,
                         const Positions &at,
                         detail::Where where = detail::Where::current()) {
  using namespace detail;
  ATTN_DSL_CHECK_SIZES(
      C.isStored() && C.rank >= 2 && R.with(-2, C[-2]) == C, C, R,
      "append: the cache and the rows may differ only in their "
      "second to last size");
  ATTN_DSL_CHECK(C[-2].isNamed() || R[-2].size <= C[-2].size,
                 "append: the cache is shorter than the rows");
  ATTN_DSL_CHECK_SIZES(
      leads(typeOf<Positions>(), C.withoutLast(2)), typeOf<Positions>(), C,
      "append: a tensor of positions must match the cache's batch");
  return op<C>("attn.append $0 to $1 at($2 : @2) : @0, @1", where, rows, cache,
               asPositions(at));
}

/// The same for a cache and a table as `paged` takes them.
template <Type C, Type R, detail::Operand Positions, Type P>
constexpr Expr<C> append(const Expr<C> &cache, const Expr<R> &rows,
                         const Positions &at, const Expr<P> &table,
                         detail::Where where = detail::Where::current()) {
  using namespace detail;
  ATTN_DSL_CHECK_SIZES(
      C.isStored() && C.rank == 4 && R.with(0, C[0]).with(2, C[2]) == C, C, R,
      "append: the cache must be [pages, heads, page size, d], and the rows "
      "[batch, heads, tokens, d]");
  ATTN_DSL_CHECK_SIZES(P.dtype == i32 && P.rank == 2 && P[0] == R[0], P, R,
                       "append: the table must be [batch, n] of i32");
  ATTN_DSL_CHECK_SIZES(leads(typeOf<Positions>(), R.withoutLast(3)),
                       typeOf<Positions>(), R,
                       "append: a tensor of positions must be [batch]");
  return op<C>("attn.append $0 to $1 pages($3 : @3) at($2 : @2) : @0, @1",
               where, rows, cache, asPositions(at), table);
}

/// `a` and then `b` along an axis, such as past and new keys.
template <int Axis, Type A, Type B>
constexpr auto concat(const Expr<A> &a, const Expr<B> &b,
                      detail::Where where = detail::Where::current()) {
  ATTN_DSL_CHECK_SIZES(
      A.has(Axis) && B.with(Axis, A[Axis]) == A, A, B,
      "concat: the tensors may differ only in size along the axis");
  return detail::op<A.with(Axis, A[Axis] + B[Axis])>(
      "tensor.concat dim($2) $0, $1 : (@0, @1) -> @r",
      {where, isMasked(a) || isMasked(b)}, a, b,
      detail::integerText(A.positionOf(Axis)));
}

/// `Size` elements along an axis from `Begin` on, such as Q out of a packed
/// QKV.
template <int Axis, int64_t Begin, int64_t Size, Type T>
constexpr auto slice(const Expr<T> &x,
                     detail::Where where = detail::Where::current()) {
  using namespace detail;
  ATTN_DSL_CHECK(T.has(Axis) && Begin >= 0 && Size >= 0 &&
                     (T[Axis].isNamed() || Begin + Size <= T[Axis].size),
                 "slice: the range lies outside the tensor");
  constexpr Type kResult = T.with(Axis, Size);
  return Expr<kResult>({Kind::Slice, &kTyping<kResult>, "",
                        Origin(where, isMasked(x)),
                        Begin * kMaxRank + T.positionOf(Axis)},
                       x);
}

} // namespace attn::dsl

#endif // ATTN_DSL_LAYERS_H
