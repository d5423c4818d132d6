#include "lib/Backend/CPU/Attention/Shifts.h"

#include "lib/Backend/CPU/Functions.h"
#include "lib/Backend/CPU/Vectors.h"

using namespace mlir;

namespace attn::cpu {

/// Further from zero, a score has too few digits to be rounded by an addition.
static Expr isHuge(Expr score) {
  constexpr double limit = 0x1p21 / scoreUnit;
  return (score > limit) | (score < -limit);
}

Expr needsNoShift(const RowState &state, Expr scoreBits) {
  constexpr int64_t highestExponentBit = 1 << 30;
  Expr fits = equal(scoreBits & highestExponentBit, 0);
  for (Expr shift : state.level)
    fits = fits & (equal(shift, 0) | equal(shift, hiddenScore));
  return allOf(fits);
}

Expr unshiftedWeight(Expr score) { return exp2InRange(score, scoreUnit); }

void setUnshiftedSums(RowState &state, const Rows &sums) {
  for (auto [i, sum] : llvm::enumerate(sums)) {
    state.total[i] = sum;
    state.level[i] = select(equal(sum, 0), sum.like(hiddenScore), 0);
  }
}

Expr shiftAbove(Expr score) {
  // An even exponent, so that halves round as they do without a shift.
  constexpr double rounder = 0x1.8p24 / scoreUnit;
  Expr even = (score + 1 / scoreUnit + rounder) - rounder;
  return select(isHuge(score), score, even);
}

Expr WholeShiftSoftmax::weigh(Expr score, Expr shift) const {
  Expr huge = select(isHuge(shift), shift, 0);
  return exp2Shifted(score - huge, shift - huge, scoreUnit);
}

} // namespace attn::cpu
