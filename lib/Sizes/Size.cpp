#include "lib/Sizes/Size.h"

#include "lib/Frontend/Onnx/Refuse.h"
#include "llvm/Support/MathExtras.h"

#include <algorithm>

namespace attn::import {

/// Keeps the work for each node bounded.
static constexpr size_t kMaxTerms = 256, kMaxDegree = 32;

Size Size::symbol(unsigned number) {
  Size size;
  size.add({number}, 1);
  return size;
}

void Size::add(const Monomial &monomial, int64_t coefficient) {
  int64_t &sum = coefficients[monomial];
  if (llvm::AddOverflow(sum, coefficient, sum))
    refuse("a size overflows 64 bits");
  if (sum == 0)
    coefficients.erase(monomial);
  if (coefficients.size() > kMaxTerms || monomial.size() > kMaxDegree)
    refuse("a size has more than {} terms or a degree above {}", kMaxTerms,
           kMaxDegree);
}

std::optional<int64_t> Size::asConstant() const {
  if (coefficients.empty())
    return 0;
  const auto &[monomial, coefficient] = *coefficients.begin();
  return monomial.empty() ? std::optional(coefficient) : std::nullopt;
}

Size operator+(Size lhs, const Size &rhs) {
  for (const auto &[monomial, coefficient] : rhs.coefficients)
    lhs.add(monomial, coefficient);
  return lhs;
}

Size operator*(const Size &lhs, const Size &rhs) {
  Size result;
  for (const auto &[left, leftFactor] : lhs.coefficients)
    for (const auto &[right, rightFactor] : rhs.coefficients) {
      Size::Monomial monomial;
      std::ranges::merge(left, right, std::back_inserter(monomial));
      int64_t coefficient = 0;
      if (llvm::MulOverflow(leftFactor, rightFactor, coefficient))
        refuse("a size overflows 64 bits");
      result.add(monomial, coefficient);
    }
  return result;
}

/// Long division, by leading terms.
std::optional<Size> Size::dividedBy(const Size &divisor) const {
  if (divisor == 0)
    return std::nullopt;
  if (divisor == -1)
    return *this * -1;
  const auto &[lead, leadFactor] = *divisor.coefficients.begin();
  Size quotient, rest = *this;
  while (rest != 0) {
    const auto &[monomial, factor] = *rest.coefficients.begin();
    if (factor == INT64_MIN || factor % leadFactor != 0 ||
        !std::ranges::includes(monomial, lead))
      return std::nullopt;
    Monomial remaining;
    std::ranges::set_difference(monomial, lead, std::back_inserter(remaining));
    Size term;
    term.add(remaining, factor / leadFactor);
    quotient = quotient + term;
    rest = rest - term * divisor;
  }
  return quotient;
}

Size product(llvm::ArrayRef<Size> sizes) {
  Size result = 1;
  for (const Size &size : sizes)
    result = result * size;
  return result;
}

} // namespace attn::import
