#include "lib/Backend/Shared/Normalizer.h"

#include <numbers>

using namespace mlir;
using namespace attn;

RowState Normalizer::init(Builder &b, Type type, size_t count) const {
  return {Rows(count, constant(b, type, firstLevel)),
          Rows(count, constant(b, type, reducer.identity()))};
}

Rows Softmax::step(ScoreTile &tile, RowState &state) const {
  return stepTo(tile.maxOfRows(state.level), tile, state);
}

Rows Softmax::stepTo(const Rows &levels, ScoreTile &tile,
                     RowState &state) const {
  Rows shifts, factors, sums;
  for (size_t i = 0; i < levels.size(); ++i) {
    shifts.push_back(shiftFor(levels[i]));
    factors.push_back(rebase(state.level[i], shifts[i]));
    sums.push_back(state.total[i] * factors[i]);
  }
  sums = tile.weighAndSum(
      sums, [&](Expr score, size_t i) { return weigh(score, shifts[i]); });
  llvm::copy(levels, state.level.begin());
  llvm::copy(sums, state.total.begin());
  return factors;
}

Expr Softmax::shiftFor(Expr level) const {
  // Until a row sees a key, −inf − −inf would make its weights NaN.
  return select(equal(level, -INFINITY), 0, level);
}

Expr Softmax::weigh(Expr score, Expr shift) const {
  return exp2((score - shift) * toLog2);
}

Rows Softmax::finish(const RowState &state) const {
  return llvm::map_to_vector<4>(
      state.total, [](Expr sum) { return select(equal(sum, 0), 0, 1 / sum); });
}

Exprs Softmax::getStatistics(Expr level, Expr total) const {
  return {level * (toLog2 / std::numbers::log2e), total};
}

Rows PlainWeights::step(ScoreTile &tile, RowState &state) const {
  // A tile may keep weights in another format than scores.
  tile.weighAndSum(state.total, [](Expr score, size_t) { return score; });
  return PlainWeights::finish(state);
}

Rows PlainWeights::finish(const RowState &state) const {
  Rows ones(state.level.size(), state.level.front().like(1));
  return ones;
}
