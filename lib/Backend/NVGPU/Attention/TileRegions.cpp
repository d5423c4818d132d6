#include "lib/Backend/NVGPU/Attention/TileRegions.h"

using namespace mlir;

namespace attn::nvgpu {

TileRegions::TileRegions(PartialOp op, const StagedTerms &terms,
                         ArrayRef<Exprs> rows, Expr lane,
                         MutableArrayRef<Fragment> products,
                         const KeyTile &keys)
    : op(op), terms(terms), rows(rows), products(products),
      scores(products.front()), keys(keys), mask(terms, rows, lane, keys) {}

Score TileRegions::computeScore(int row, int column) {
  Exprs own = llvm::map_to_vector<4>(
      products, [&](Fragment &segment) { return segment.at(row, column); });
  Expr key = mask.keyOf(column);
  return inlineScore(op, own, rows[row], key, readTable,
                     terms.recall(op.getScore(), row, column, loaded));
}

void TileRegions::applyScoreAndMask(double hidden) {
  if (!op.getScore().empty())
    scores.map([&](Expr, int row, int column) {
      return computeScore(row, column).value;
    });
  mask.forEachCondition(scores, loaded, [&](int row, int column, Expr visible) {
    Expr &score = scores.at(row, column);
    score = select(visible, score, hidden);
  });
}

/// A second matrix for the terms would not fit the registers. So the mask comes
/// first, as bits, and each term is reduced as soon as it is known.
void TileRegions::applyScoreAndReduce(Reducer reducer, Rows &totals) {
  auto reduce = [&](function_ref<Expr(int row, int column)> isVisible) {
    loaded.clear();
    scores.map([&](Expr, int row, int column) {
      Score score = computeScore(row, column);
      Expr visible = isVisible(row, column);
      Expr term = score.term.value_or(score.value);
      totals[row] =
          reducer(totals[row], select(visible, term, reducer.identity()));
      return select(visible, score.value, 0);
    });
  };
  auto reduceVisible = [&] {
    size_t wordsInRow = llvm::divideCeil(scores.layout.columns, wordBits);
    SmallVector<Exprs> words(rows.size(),
                             Exprs(wordsInRow, keys.begin.like(-1)));
    mask.forEachCondition(words, loaded,
                          [&](int row, int column, Expr visible) {
                            Expr &word = words[row][column / wordBits];
                            word = select(visible, word, word & ~bitOf(column));
                          });
    reduce([&](int row, int column) {
      return notEqual(words[row][column / wordBits] & bitOf(column), 0);
    });
  };
  Expr isMasked = !keys.unmasked;
  ifThen(isMasked | mask.isRagged(), {scores, totals}, reduceVisible,
         [&] { reduce([&](int, int) { return isMasked.like(1); }); });
}

void TileRegions::applyWeight() {
  scores.map([&](Expr weight, int row, int column) {
    Expr key = mask.keyOf(column);
    return inlineWeight(op, weight, rows[row], key, readTable,
                        terms.recall(op.getWeight(), row, column, loaded));
  });
}

} // namespace attn::nvgpu
