// Quantised caches and weights.

#ifndef ATTN_DSL_QUANTIZED_H
#define ATTN_DSL_QUANTIZED_H

#include "attn/DSL/Layers.h"

namespace attn::dsl {

/// The fp8 formats are held in their own types or in `i8`, the others in `i8`.
// NOLINTBEGIN(readability-identifier-naming): these are the dialect's names.
enum class Format { int8, uint8, int4, uint4, f8E4M3FN, f8E5M2, q8_0, q4_0 };
// NOLINTEND(readability-identifier-naming)

template <Type N, Type S>
struct Scaled {
  Expr<N> numbers;
  Expr<S> scales;
};

template <Type N, Type S>
Scaled(Expr<N>, Expr<S>) -> Scaled<N, S>;

template <Type N, Type S>
struct Shifted {
  Expr<N> numbers;
  Expr<S> scales;
  Expr<S.of(i8)> zeros;
};

namespace detail {

struct Storage {
  const char *name;
  DType dtype;
  /// So many numbers take so many bytes.
  int64_t count, bytes;
};

constexpr Storage storageOf(Format format) {
  constexpr Storage kAll[] = {
      {"int8", i8, 1, 1},           {"uint8", i8, 1, 1},
      {"int4", i8, 2, 1},           {"uint4", i8, 2, 1},
      {"f8E4M3FN", f8E4M3FN, 1, 1}, {"f8E5M2", f8E5M2, 1, 1},
      {"q8_0", i8, 32, 34},         {"q4_0", i8, 32, 18}};
  return kAll[static_cast<int>(format)];
}

/// `T` with each `From` of its last dimension become `To`.
template <Type T, int64_t From, int64_t To>
constexpr Type resizeRows() {
  ATTN_DSL_CHECK(T.rank > 0 && (From == To ||
                                (!T[-1].isNamed() && T[-1].size % From == 0)),
                 "a packed format needs a static last size that holds whole "
                 "groups: 2 numbers for 4 bits, 32 for q8_0 and q4_0");
  return From == To ? T : T.with(-1, T[-1].size / From * To);
}

template <Format F, Type X>
constexpr Type numbersType() {
  ATTN_DSL_CHECK(X.isFloatTensor(), "quantize takes a tensor of floats");
  constexpr Storage kStorage = storageOf(F);
  return resizeRows<X, kStorage.count, kStorage.bytes>().of(kStorage.dtype);
}

/// The size of each of `count` blocks of `whole`: 0 for all of it, and negative
/// if they do not fit.
constexpr int64_t blockOf(const Dim &count, const Dim &whole) {
  if (count == 1 || count == whole)
    return count == 1 ? 0 : 1;
  if (!count.isNamed() && !whole.isNamed())
    return divides(count, whole) ? whole.size / count.size : -1;
  // Such a count is named like "tokens/16".
  std::string_view name = count.name;
  int64_t size = 0;
  for (char digit : name.substr(name.rfind('/') + 1))
    size = '0' <= digit && digit <= '9' && size < kMaxSize
               ? size * 10 + digit - '0'
               : 0;
  return size > 0 && whole / size == count ? size : -1;
}

constexpr bool coversBlocks(const Type &table, const Type &floats) {
  for (int axis = -table.rank; axis < 0; ++axis)
    if (blockOf(table[axis], floats[axis]) < 0)
      return false;
  return table.rank <= floats.rank && table.varies == 0;
}

constexpr Dag spellBlock(const Type &table, const Type &floats) {
  Dag sizes = list();
  for (int axis = -table.rank; axis < 0; ++axis)
    sizes = list(sizes, integerText(blockOf(table[axis], floats[axis])));
  return table.rank > 0 ? text(" block [$0]", sizes) : text("");
}

/// What follows the first operand of attn.quantize or attn.dequantize.
template <Format F, Type Floats, typename Scale, typename Zero>
constexpr Dag spellScales(const Scale &scale, const Zero &zero) {
  constexpr Type kScale = typeOf<Scale>(), kZero = typeOf<Zero>();
  ATTN_DSL_CHECK((storageOf(F).count < 32 || kIsNone<Scale>) &&
                     (F <= Format::uint4 || kIsNone<Zero>),
                 "q8_0 and q4_0 take no scales, and only the other integers "
                 "take zero points");
  ATTN_DSL_CHECK(
      (kIsNone<Scale> || (Expression<Scale> &&
                          (kScale.isFloatTensor() || kScale.dtype == f32))) &&
          (kIsNone<Zero> ||
           (kZero.isTensor && (kZero.isFloat() || kZero.dtype == i8))),
      "scales are a tensor of floats or a scalar<f32>, and zero points a "
      "tensor of floats or of i8");
  constexpr Type kBoth = broadcast(kScale, kZero);
  ATTN_DSL_CHECK_SIZES(
      broadcastsTo(kZero, kBoth) && coversBlocks(kBoth, Floats), kBoth, Floats,
      "the shape of the scales, which is also that of the zero points, must "
      "divide that of the floats");
  return text("~ scale $0~~ zero $1~$2", scale, zero,
              spellBlock(kBoth, Floats));
}

template <Type X, DType Element, int64_t... Block>
constexpr Type scalesType() {
  constexpr int kCount = sizeof...(Block);
  ATTN_DSL_CHECK(Element >= f16 && 0 < kCount && kCount <= X.rank &&
                     ((Block >= 0) && ...),
                 "finding scales takes their type of floats, and the last "
                 "sizes of a block, of which 0 is a whole dimension");
  constexpr Type kScales = [] {
    Type scales = X.of(Element);
    int axis = -kCount;
    for (int64_t size : {Block...}) {
      if (size != 1)
        scales = scales.with(axis, size == 0                ? Dim(1)
                                   : divides(size, X[axis]) ? X[axis] / size
                                                            : Dim(0));
      ++axis;
    }
    return scales;
  }();
  ATTN_DSL_CHECK(coversBlocks(kScales, X), "the blocks do not fill the tensor");
  return kScales;
}

/// The op that finds `count` tensors, whose types `found` spells.
template <Format F, Type X, int64_t... Block>
constexpr Dag findScales(const Expr<X> &x, const Dag &found, int count,
                         Where where) {
  requireUnmasked(x);
  return Dag({Kind::Pair, &kTyping<numbersType<F, X>()>,
              "attn.quantize $0 : (@1) -> (@r, $2)", where, count - 1},
             text(count == 1 ? "$0 $1 symmetric block [$2]"
                             : "$0 $1 asymmetric block [$2]",
                  text(storageOf(F).name), x, list(integerText(Block)...)),
             x, found);
}

template <Type T>
constexpr Expr<T> resultOf(const Dag &op, int number) {
  return Expr<T>({Kind::Result, &kTyping<T>, "", {}, number}, op);
}

template <Type T>
constexpr Dag typeText() {
  return Dag({Kind::Text, &kTyping<T>, "@r"});
}

} // namespace detail

/// `(numbers − zero) · scale`. An attention or a projection computes it as it
/// loads it.
template <Format F, DType Element = f32, Type N, typename Scale = detail::None,
          typename Zero = detail::None>
constexpr auto dequantize(const Expr<N> &numbers, const Scale &scale = {},
                          const Zero &zero = {},
                          detail::Where where = detail::Where::current()) {
  using namespace detail;
  constexpr Storage kStorage = storageOf(F);
  ATTN_DSL_CHECK(Element >= f16 && (N.dtype == i8 || N.dtype == kStorage.dtype),
                 "dequantize makes floats of i8, or of the format's own fp8");
  constexpr Type kFloats =
      resizeRows<N, kStorage.bytes, kStorage.count>().of(Element);
  return op<kFloats>("attn.dequantize $0 $1$2 : (@1$3) -> @r", where,
                     text(kStorage.name), numbers,
                     spellScales<F, kFloats>(scale, zero),
                     text("~, @0~~, @1~", scale, zero));
}

/// The numbers nearest to `x / scale + zero`.
template <Format F, Type X, typename Scale = detail::None,
          typename Zero = detail::None>
constexpr auto quantize(const Expr<X> &x, const Scale &scale = {},
                        const Zero &zero = {},
                        detail::Where where = detail::Where::current()) {
  using namespace detail;
  requireUnmasked(x);
  return op<numbersType<F, X>()>(
      "attn.quantize $0 $1$2 : (@1$3) -> @r", where, text(storageOf(F).name), x,
      spellScales<F, X>(scale, zero), text("~, @0~~, @1~", scale, zero));
}

/// Finds a scale of the type `Element` for each block, whose last sizes are
/// `Block`. There, 0 is a whole dimension.
template <Format F, DType Element, int64_t... Block, Type X>
constexpr auto
quantizeSymmetric(const Expr<X> &x,
                  detail::Where where = detail::Where::current()) {
  using namespace detail;
  ATTN_DSL_CHECK(F != Format::uint8 && F != Format::uint4 && F < Format::q8_0,
                 "quantizeSymmetric takes int8, int4 or an fp8");
  constexpr Type kNumbers = numbersType<F, X>();
  constexpr Type kScales = scalesType<X, Element, Block...>();
  Dag all = findScales<F, X, Block...>(x, typeText<kScales>(), 1, where);
  return Scaled<kNumbers, kScales>{resultOf<kNumbers>(all, 0),
                                   resultOf<kScales>(all, 1)};
}

/// The same with a zero point for each block.
template <Format F, DType Element, int64_t... Block, Type X>
constexpr auto
quantizeAsymmetric(const Expr<X> &x,
                   detail::Where where = detail::Where::current()) {
  using namespace detail;
  ATTN_DSL_CHECK(F <= Format::uint4,
                 "quantizeAsymmetric takes int8, uint8, int4 or uint4");
  constexpr Type kNumbers = numbersType<F, X>();
  constexpr Type kScales = scalesType<X, Element, Block...>();
  constexpr Type kZeros = kScales.of(i8);
  Dag all = findScales<F, X, Block...>(
      x, list(typeText<kScales>(), typeText<kZeros>()), 2, where);
  return Shifted<kNumbers, kScales>{resultOf<kNumbers>(all, 0),
                                    resultOf<kScales>(all, 1),
                                    resultOf<kZeros>(all, 2)};
}

} // namespace attn::dsl

#endif // ATTN_DSL_QUANTIZED_H
