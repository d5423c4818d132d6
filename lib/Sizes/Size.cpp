#include "lib/Sizes/Size.h"

#include "llvm/Support/MathExtras.h"

#include <algorithm>

namespace attn {

Size Size::symbol(unsigned number) {
  Size size;
  size.add({number}, 1);
  return size;
}

void Size::add(const Monomial &monomial, int64_t coefficient) {
  int64_t &sum = coefficients[monomial];
  lost |= llvm::AddOverflow(sum, coefficient, sum) != 0;
  if (sum == 0)
    coefficients.erase(monomial);
  lost |= coefficients.size() > kMaxTerms || monomial.size() > kMaxDegree;
  if (lost)
    coefficients.clear();
}

bool Size::isModest() const {
  return !lost &&
         llvm::all_of(llvm::make_second_range(coefficients), llvm::isInt<32>);
}

std::optional<int64_t> Size::asConstant() const {
  if (coefficients.empty())
    return lost ? std::nullopt : std::optional(0);
  const auto &[monomial, coefficient] = *coefficients.begin();
  return monomial.empty() ? std::optional(coefficient) : std::nullopt;
}

Size operator+(Size lhs, const Size &rhs) {
  if (rhs.lost)
    return rhs;
  for (const auto &[monomial, coefficient] : rhs.coefficients)
    lhs.add(monomial, coefficient);
  return lhs;
}

Size operator*(const Size &lhs, const Size &rhs) {
  Size result;
  result.lost = lhs.lost || rhs.lost;
  for (const auto &[left, leftFactor] : lhs.coefficients)
    for (const auto &[right, rightFactor] : rhs.coefficients) {
      Size::Monomial monomial;
      std::ranges::merge(left, right, std::back_inserter(monomial));
      int64_t coefficient = 0;
      result.lost |=
          llvm::MulOverflow(leftFactor, rightFactor, coefficient) != 0;
      result.add(monomial, coefficient);
    }
  return result;
}

/// Long division, by leading terms.
Size Size::quotient(const Size &divisor) const {
  if (divisor.coefficients.empty())
    return divisor;
  const auto &[lead, leadFactor] = *divisor.coefficients.begin();
  Size result, rest = *this;
  while (!rest.coefficients.empty() && !result.lost) {
    auto [monomial, factor] = *rest.coefficients.begin();
    if (factor == INT64_MIN || factor % leadFactor != 0 ||
        !std::ranges::includes(monomial, lead)) {
      rest.coefficients.erase(monomial);
      continue;
    }
    Monomial remaining;
    std::ranges::set_difference(monomial, lead, std::back_inserter(remaining));
    Size term;
    term.add(remaining, factor / leadFactor);
    result = result + term;
    rest = rest - term * divisor;
  }
  return rest.lost ? rest : result;
}

std::optional<Size> Size::dividedBy(const Size &divisor) const {
  Size result = quotient(divisor);
  if (divisor == 0 || result * divisor != *this)
    return std::nullopt;
  return result;
}

Size product(llvm::ArrayRef<Size> sizes) {
  Size result = 1;
  for (const Size &size : sizes)
    result = result * size;
  return result;
}

std::optional<Refinement> Refinement::find(Sizes from, Sizes to) {
  if (llvm::is_contained(from, 0) || llvm::is_contained(to, 0))
    return std::nullopt;
  Refinement result;
  result.from.resize(from.size());
  result.to.resize(to.size());
  for (size_t i = 0, j = 0; i < from.size() || j < to.size();) {
    // A unit joins the other shape's next dimension, or else its last.
    for (auto [groups, next] : {std::pair(&result.from, i), {&result.to, j}})
      if (!groups->empty())
        (*groups)[std::min(next, groups->size() - 1)].push_back(
            std::ssize(result.pieces));
    Size left = i < from.size() ? from[i] : 0;
    Size right = j < to.size() ? to[j] : 0;
    Size &piece = result.pieces.emplace_back(left);
    if (left == right) {
      ++i, ++j;
    } else if (left == 1) {
      ++i;
    } else if (right == 1) {
      piece = 1;
      ++j;
    } else if (std::optional<Size> rest = right.dividedBy(left);
               rest && right != 0) {
      to[j] = *rest;
      ++i;
    } else if (std::optional<Size> rest = left.dividedBy(right);
               rest && left != 0) {
      piece = right;
      from[i] = *rest;
      ++j;
    } else {
      return std::nullopt;
    }
  }
  return result;
}

} // namespace attn
