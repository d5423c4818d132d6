// Sizes as polynomials, such as `batch · (past + tokens)`. Two sizes are the
// same for all inputs if their polynomials are, however a model spells them.

#ifndef ATTN_SIZES_SIZE_H
#define ATTN_SIZES_SIZE_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/SmallVector.h"

#include <map>
#include <optional>
#include <vector>

namespace attn::import {

class Size {
public:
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

  const Terms &terms() const { return coefficients; }
  std::optional<int64_t> asConstant() const;
  /// The quotient, if it is a polynomial too.
  std::optional<Size> dividedBy(const Size &divisor) const;

  friend Size operator+(Size lhs, const Size &rhs);
  friend Size operator*(const Size &lhs, const Size &rhs);
  friend Size operator-(const Size &lhs, const Size &rhs) {
    return lhs + rhs * -1;
  }
  friend bool operator==(const Size &, const Size &) = default;
  /// An arbitrary order, for maps.
  friend bool operator<(const Size &lhs, const Size &rhs) {
    return lhs.coefficients < rhs.coefficients;
  }

private:
  void add(const Monomial &monomial, int64_t coefficient);

  Terms coefficients;
};

using Shape = llvm::SmallVector<Size, 4>;

Size product(llvm::ArrayRef<Size> sizes);

} // namespace attn::import

#endif // ATTN_SIZES_SIZE_H
