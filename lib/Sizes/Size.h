// Sizes as polynomials, such as `batch · (past + tokens)`. Two sizes are the
// same for all inputs if their polynomials are, however a graph spells them.

#ifndef ATTN_SIZES_SIZE_H
#define ATTN_SIZES_SIZE_H

#include "mlir/Dialect/Utils/ReshapeOpsUtils.h"

#include <map>
#include <optional>
#include <vector>

namespace attn {

class Size {
public:
  /// These keep the work for each operation bounded.
  static constexpr size_t kMaxTerms = 256, kMaxDegree = 32;

  /// A product of symbols, by their numbers in ascending order.
  using Monomial = std::vector<unsigned>;
  /// Puts the leading term first, in an order that multiplication preserves.
  struct Descending {
    bool operator()(const Monomial &lhs, const Monomial &rhs) const {
      return lhs.size() != rhs.size() ? lhs.size() > rhs.size() : lhs < rhs;
    }
  };
  using Terms = std::map<Monomial, int64_t, Descending>;

  Size(int64_t number = 0) { add({}, number); }
  static Size symbol(unsigned number);

  /// Whether it outgrew those limits or 64 bits. Like a NaN, it then equals
  /// nothing, and all that is computed from it is lost too.
  bool isLost() const { return lost; }
  /// Whether its coefficients fit in 32 bits.
  bool isModest() const;
  const Terms &terms() const { return coefficients; }
  std::optional<int64_t> asConstant() const;
  /// Divides, and drops the terms that are no multiples of `divisor`.
  Size quotient(const Size &divisor) const;
  /// The quotient, if there is no remainder.
  std::optional<Size> dividedBy(const Size &divisor) const;

  friend Size operator+(Size lhs, const Size &rhs);
  friend Size operator*(const Size &lhs, const Size &rhs);
  friend Size operator-(const Size &lhs, const Size &rhs) {
    return lhs + rhs * -1;
  }
  friend bool operator==(const Size &lhs, const Size &rhs) {
    return !lhs.lost && !rhs.lost && lhs.coefficients == rhs.coefficients;
  }
  /// An arbitrary order, for maps of sizes that are not lost.
  friend bool operator<(const Size &lhs, const Size &rhs) {
    return lhs.coefficients < rhs.coefficients;
  }

private:
  void add(const Monomial &monomial, int64_t coefficient);

  Terms coefficients;
  bool lost = false;
};

using Sizes = llvm::SmallVector<Size, 4>;

Size product(llvm::ArrayRef<Size> sizes);

/// The shape that two others are both collapsed forms of, as [2, 3, 4] is for
/// [6, 4] and [2, 12].
struct Refinement {
  static std::optional<Refinement> find(Sizes from, Sizes to);

  Sizes pieces;
  /// The pieces of each dimension of the two shapes.
  llvm::SmallVector<mlir::ReassociationIndices> from, to;
};

} // namespace attn

#endif // ATTN_SIZES_SIZE_H
