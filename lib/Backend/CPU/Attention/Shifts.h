// A softmax that mostly subtracts nothing, for the `lanes` key loop.
//
// A row's highest score is subtracted only to keep the weights within range,
// which small scores are anyway. Those skip the maximum, the subtraction and
// the test for underflow: half of the softmax's time.
//
// Whether a tile is small depends on other rows and on hidden keys, which must
// not show in a row's result. So any other shift is a whole power of two, and
// changes only the exponents of the weights and of their sum.

#ifndef ATTN_BACKEND_CPU_ATTENTION_SHIFTS_H
#define ATTN_BACKEND_CPU_ATTENTION_SHIFTS_H

#include "lib/Backend/Shared/Normalizer.h"

namespace attn::cpu {

/// A score of 1 stands for the weight 2^32. With this unit, one bit of a score
/// says whether it is small: whether its weight is between 2^−64 and 2^64.
constexpr double scoreUnit = 32;

/// Values within 2^±this times the weights of small scores stay within range.
constexpr int moderateExponent = 32;

/// Whether rows in `state` can take scores unshifted. `scoreBits` is the OR of
/// the scores' bits.
Expr needsNoShift(const RowState &state, Expr scoreBits);

Expr unshiftedWeight(Expr score);

/// Records sums of unshifted weights. A row that has seen no key stays free to
/// take any shift.
void setUnshiftedSums(RowState &state, const Rows &sums);

/// A shift that is a little above `score`.
Expr shiftAbove(Expr score);

/// Weighs the other tiles, whose `maxOfRows` must give such shifts.
class WholeShiftSoftmax final : public Softmax {
public:
  WholeShiftSoftmax() : Softmax(scoreUnit) {}

protected:
  Expr weigh(Expr score, Expr shift) const override;
};

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_ATTENTION_SHIFTS_H
