#include "lib/Backend/Shared/Normalizer.h"

#include <limits>
#include <numbers>

using namespace mlir;
using namespace attn;

static constexpr double infinity = std::numeric_limits<double>::infinity();

static Rows onesLike(const Rows &rows) {
  Rows ones(rows.size(), rows.front().like(1));
  return ones;
}

SoftmaxState Normalizer::init(Builder &b, Type type, size_t count) {
  return {Rows(count, constant(b, type, -infinity)),
          Rows(count, constant(b, type, 0))};
}

Expr Normalizer::shiftFor(Expr highest) const {
  // Until a row sees a key, −inf − −inf would make its weights NaN.
  Expr finite = select(equal(highest, -infinity), 0, highest);
  return fuseScale ? finite * toLog2 : finite;
}

Expr Normalizer::weight(Expr score, Expr shift) const {
  if (shiftedWeight)
    return shiftedWeight(score, shift);
  return power(fuseScale ? fma(score, toLog2, -shift)
                         : (score - shift) * toLog2);
}

Expr Normalizer::rebase(Expr highest, Expr shift) const {
  // Rounded as the earlier shift was, so that an unchanged row gets exactly 1.
  return fuseScale ? power(highest * toLog2 - shift) : weight(highest, shift);
}

Rows Normalizer::step(ScoreTile &tile, SoftmaxState &state) const {
  if (plainScale) {
    tile.weighAndSum(state.sum,
                     [&](Expr score, size_t) { return score * *plainScale; });
    return onesLike(state.sum);
  }
  return step(tile, state, tile.maxOfRows(state.highest));
}

Rows Normalizer::step(ScoreTile &tile, SoftmaxState &state,
                      const Rows &highest) const {
  Rows shifts, factors, sums;
  for (size_t i = 0; i < highest.size(); ++i) {
    shifts.push_back(shiftFor(highest[i]));
    factors.push_back(rebase(state.highest[i], shifts[i]));
    sums.push_back(state.sum[i] * factors[i]);
  }
  sums = tile.weighAndSum(
      sums, [&](Expr score, size_t i) { return weight(score, shifts[i]); });
  llvm::copy(highest, state.highest.begin());
  llvm::copy(sums, state.sum.begin());
  return factors;
}

Rows Normalizer::finish(const SoftmaxState &state) const {
  if (plainScale)
    return onesLike(state.sum);
  return llvm::map_to_vector<4>(
      state.sum, [](Expr sum) { return select(equal(sum, 0), 0, 1 / sum); });
}

Expr Normalizer::toNatural(Expr highest) const {
  return highest * (toLog2 / std::numbers::log2e);
}
