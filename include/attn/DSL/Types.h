// Element types and shapes, as values that can be template arguments.

#ifndef ATTN_DSL_TYPES_H
#define ATTN_DSL_TYPES_H

#include "attn/DSL/Mistakes.h"

#include <algorithm>
#include <cstdint>
#include <string_view>

/// ATTN_DSL_CHECK of a condition on the sizes in two types. If two of their
/// names are nearly the same, an error that shows both comes first.
#define ATTN_DSL_CHECK_SIZES(condition, one, other, message)                   \
  do {                                                                         \
    constexpr bool kFits = condition;                                          \
    if constexpr (!kFits) {                                                    \
      constexpr auto kNames = ::attn::dsl::detail::findNearNames(one, other);  \
      static_cast<void>(sizeof(                                                \
          ::attn::dsl::detail::MisspeltOrMismatchedSizes<kNames.first,         \
                                                         kNames.second>));     \
    }                                                                          \
    static_assert(kFits, message);                                             \
  } while (false)

namespace attn::dsl {

namespace detail {

constexpr int kMaxRank = 8;
constexpr int64_t kMaxSize = 1 << 29;

} // namespace detail

/// From narrow to wide. `idx` is MLIR's `index`, the type of sizes and
/// coordinates. The two fp8 types are only stored and converted, and so count
/// neither as integers nor as floats.
enum DType {
  boolean,
  i8,
  i16,
  i32,
  i64,
  idx,
  f8E4M3FN,
  f8E5M2,
  f16,
  bf16,
  f32,
  f64
};

/// A static size such as 64, or the name of one that each call chooses.
struct Dim {
  constexpr Dim() = default;
  constexpr Dim(int64_t size) : size(size) {}
  template <std::size_t N>
  constexpr Dim(const char (&text)[N])
      : Dim(text, std::make_index_sequence<(N < kRoom ? N : kRoom)>()) {
    static_assert(1 < N && N <= kRoom, "a dimension's name has 1 to 47 bytes");
  }

  constexpr bool isNamed() const { return name[0] != 0; }
  constexpr bool operator==(const Dim &) const = default;

  /// Sizes that follow from named ones are named by their formula.
  friend constexpr Dim operator+(const Dim &a, const Dim &b) {
    return a.isNamed() || b.isNamed() ? formula(a, "+", b) : a.size + b.size;
  }
  friend constexpr Dim operator*(const Dim &a, const Dim &b) {
    if (!a.isNamed() && !b.isNamed())
      return a.size * b.size;
    // Joining the heads of a split gives the width back.
    Dim whole;
    for (int i = 0; b.name[i] && !a.isNamed(); whole.name[i] = b.name[i], ++i)
      if (b.name[i] == '/' && whole / a == b)
        return whole;
    return formula(a, "*", b);
  }
  friend constexpr Dim operator-(const Dim &a, const Dim &b) {
    return a.isNamed() || b.isNamed() ? formula(a, "-", b) : a.size - b.size;
  }
  friend constexpr Dim operator/(const Dim &a, const Dim &b) {
    return a.isNamed() || b.isNamed() ? formula(a, "/", b) : a.size / b.size;
  }

  static constexpr std::size_t kRoom = 48;
  char name[kRoom] = {};
  int64_t size = 0;

private:
  /// Clang's messages show a name as text only if it is initialised at once,
  /// with its final zero.
  template <std::size_t... Positions>
  constexpr Dim(const char *text, std::index_sequence<Positions...>)
      : name{text[Positions]...} {}

  constexpr void append(const char *text) {
    std::size_t end = 0;
    while (name[end])
      ++end;
    for (; *text; ++text) {
      ATTN_DSL_REQUIRE(end + 1 < kRoom, "a dimension's name has 1 to 47 bytes");
      name[end++] = *text;
    }
  }

  constexpr void appendDigits(int64_t number) {
    if (number > 9)
      appendDigits(number / 10);
    const char digit[] = {static_cast<char>('0' + number % 10), 0};
    append(digit);
  }

  static constexpr Dim formula(const Dim &a, const char *sign, const Dim &b) {
    Dim result;
    a.isNamed() ? result.append(a.name) : result.appendDigits(a.size);
    result.append(sign);
    b.isNamed() ? result.append(b.name) : result.appendDigits(b.size);
    return result;
  }
};

/// The type of an expression. A negative axis counts from the end.
struct Type {
  DType dtype = f32;
  /// Otherwise a scalar.
  bool isTensor = false;
  int rank = 0;
  Dim dims[detail::kMaxRank] = {};
  /// For a scalar: bit n says that it varies with the coordinate along axis
  /// −1 − n, and so exists only beside a tensor.
  unsigned varies = 0;

  constexpr bool has(int axis) const { return -rank <= axis && axis < rank; }
  constexpr int positionOf(int axis) const {
    return axis < 0 ? axis + rank : axis;
  }
  /// An axis that the type lacks has size 1, as in broadcasting.
  constexpr Dim operator[](int axis) const {
    return has(axis) ? dims[positionOf(axis)] : Dim(1);
  }

  constexpr Type of(DType element) const {
    Type result = *this;
    result.dtype = element;
    return result;
  }
  constexpr Type with(int axis, const Dim &dim) const {
    Type result = *this;
    if (has(axis))
      result.dims[positionOf(axis)] = dim;
    return result;
  }
  constexpr Type followedBy(const Dim &dim) const {
    ATTN_DSL_REQUIRE(rank < detail::kMaxRank,
                     "a tensor has at most 8 dimensions");
    Type result = *this;
    result.dims[result.rank++] = dim;
    return result;
  }
  constexpr Type withoutLast(int count) const {
    Type result = {dtype, true};
    for (int axis = 0; axis < rank - count; ++axis)
      result = result.followedBy(dims[axis]);
    return result;
  }

  /// As in `varies`, the axes of a static 1.
  constexpr unsigned units() const {
    unsigned axes = 0;
    for (int n = 0; n < rank; ++n)
      axes |= static_cast<unsigned>(dims[rank - 1 - n] == 1) << n;
    return axes;
  }

  constexpr bool isFloat() const { return dtype >= f16; }
  constexpr bool isInteger() const { return dtype != boolean && dtype <= idx; }
  constexpr bool isFloat8() const { return idx < dtype && dtype < f16; }
  /// Whether a cache can hold its elements.
  constexpr bool isStored() const { return dtype == i8 || dtype > idx; }
  /// Whether this is a tensor of floats with at least `least` dimensions.
  constexpr bool isFloatTensor(int least = 0) const {
    return isTensor && isFloat() && rank >= least;
  }
  constexpr bool operator==(const Type &) const = default;
};

namespace detail {

template <DType Element, Dim... Dims>
constexpr Type tensorType() {
  static_assert(sizeof...(Dims) <= kMaxRank,
                "a tensor has at most 8 dimensions");
  static_assert(((0 <= Dims.size && Dims.size <= kMaxSize) && ...),
                "a static size is from 0 to 2^29; name a size that varies");
  Type type = {Element, true};
  ((type = type.followedBy(Dims)), ...);
  return type;
}

constexpr bool divides(const Dim &part, const Dim &whole) {
  return part.isNamed() || whole.isNamed() ||
         (part.size > 0 && whole.size % part.size == 0);
}

/// The shape that both would broadcast to, with the element type of `a`.
constexpr Type broadcast(const Type &a, const Type &b) {
  Type result = {a.dtype, a.isTensor || b.isTensor};
  for (int axis = -(a.rank > b.rank ? a.rank : b.rank); axis < 0; ++axis)
    result = result.followedBy(a[axis] == 1 ? b[axis] : a[axis]);
  return result;
}

constexpr bool broadcastsTo(const Type &from, const Type &to) {
  for (int axis = -from.rank; axis < 0; ++axis)
    if (from[axis] != 1 && from[axis] != to[axis])
      return false;
  return from.rank <= to.rank;
}

/// Whether two names differ, but in no more than two neighbouring letters.
constexpr bool areNear(std::string_view a, std::string_view b) {
  std::size_t length = std::max(a.size(), b.size());
  while (!a.empty() && !b.empty() && a.front() == b.front())
    a.remove_prefix(1), b.remove_prefix(1);
  while (!a.empty() && !b.empty() && a.back() == b.back())
    a.remove_suffix(1), b.remove_suffix(1);
  std::size_t differing = std::max(a.size(), b.size());
  return 0 < differing && differing <= 2 && 2 * differing <= length;
}

constexpr std::pair<Dim, Dim> findNearNames(const Type &a, const Type &b) {
  for (int i = 0; i < a.rank; ++i)
    for (int j = 0; j < b.rank; ++j)
      if (areNear(a.dims[i].name, b.dims[j].name))
        return {a.dims[i], b.dims[j]};
  return {};
}

/// Never defined for two names, so that the error's own line shows them.
template <Dim One, Dim Other>
struct MisspeltOrMismatchedSizes;
template <>
struct MisspeltOrMismatchedSizes<Dim{}, Dim{}> {};

} // namespace detail
} // namespace attn::dsl

#endif // ATTN_DSL_TYPES_H
