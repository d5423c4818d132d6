#include "lib/Backend/NVGPU/Attention/TileRegions.h"

#include "lib/Backend/NVGPU/Instructions.h"

using namespace mlir;

namespace attn::nvgpu {

constexpr int wordBits = 32;

static int32_t bitOf(int column) {
  return static_cast<int32_t>(1U << column % wordBits);
}

TileRegions::TileRegions(PartialOp op, const StagedTerms &terms,
                         ArrayRef<Exprs> rows, Expr lane,
                         MutableArrayRef<Fragment> products,
                         const KeyTile &keys)
    : op(op), terms(terms), rows(rows), products(products),
      scores(products.front()), keys(keys),
      firstKey(keys.begin + FragmentLayout::originOf(lane).column) {}

Score TileRegions::computeScore(int row, int column) {
  Exprs own = llvm::map_to_vector<4>(
      products, [&](Fragment &segment) { return segment.at(row, column); });
  Expr key = keyOf(column);
  return inlineScore(op, own, rows[row], key, readTable,
                     terms.recall(op.getScore(), row, column, loaded));
}

Expr TileRegions::isRagged() {
  return keys.end - keys.begin < op.getSchedule().getKeyTile();
}

/// Unrolled, a mask's loads would all start at once, in registers that are not
/// to spare. So a loop gathers its answers, 32 to a register.
void TileRegions::maskThroughBits(Hide hide) {
  constexpr int atOnce = 4;
  FragmentLayout layout = scores.layout;
  Expr zero = firstKey.like(0);
  SmallVector<Exprs> ownRows(rows);
  for (Exprs &row : ownRows)
    row.back() = unhoistable(row.back());
  for (int first = 0; first < layout.columns; first += wordBits) {
    int count = std::min(wordBits, layout.columns - first);
    Exprs words(layout.rows, zero);
    forLoop(zero.builder(), zero, count, atOnce, words, [&](Expr bit) {
      Expr start =
          firstKey +
          (bit + first) * (FragmentLayout::columnOffset(atOnce) / atOnce);
      for (auto [word, row] : llvm::zip(words, ownRows)) {
        Expr answers = zero;
        for (int i = 0; i < atOnce; ++i)
          answers = answers |
                    inlineMask(op, row, start + FragmentLayout::columnOffset(i))
                            .toI32()
                        << i;
        word = word | answers << bit;
      }
    });
    for (int row = 0; row < layout.rows; ++row)
      for (int bit = 0; bit < count; ++bit)
        hide(row, first + bit, notEqual(words[row] & bitOf(bit), 0));
  }
}

void TileRegions::forEachCondition(const Carried &carried, Hide hide) {
  auto askEach = [&](function_ref<Expr(int row, int column)> isVisible) {
    for (int column = 0; column < scores.layout.columns; ++column)
      for (int row = 0; row < scores.layout.rows; ++row)
        hide(row, column, isVisible(row, column));
  };
  // Across a branch, loading again is cheaper than the registers to keep them.
  if (!keys.unmasked.asConstant())
    loaded.clear();
  ifThen(!keys.unmasked, carried, [&] {
    if (op.getMask().empty())
      return;
    if (terms.plan.maskGathers)
      return maskThroughBits(hide);
    askEach([&](int row, int column) {
      Expr key = keyOf(column);
      IRMapping known = terms.recall(op.getMask(), row, column, loaded);
      for (Value condition : terms.plan.implied)
        known.map(condition, keys.unmasked.like(1).value());
      return inlineMask(op, rows[row], key, readTable, known);
    });
  });
  loaded.clear();
  ifThen(isRagged(), carried, [&] {
    Expr remaining = keys.end - firstKey;
    askEach([&](int, int column) {
      return FragmentLayout::columnOffset(column) < remaining;
    });
  });
}

void TileRegions::applyScoreAndMask(double hidden) {
  if (!op.getScore().empty())
    scores.map([&](Expr, int row, int column) {
      return computeScore(row, column).value;
    });
  forEachCondition(scores, [&](int row, int column, Expr visible) {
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
    SmallVector<Exprs> words(rows.size(), Exprs(wordsInRow, firstKey.like(-1)));
    forEachCondition(words, [&](int row, int column, Expr visible) {
      Expr &word = words[row][column / wordBits];
      word = select(visible, word, word & ~bitOf(column));
    });
    reduce([&](int row, int column) {
      return notEqual(words[row][column / wordBits] & bitOf(column), 0);
    });
  };
  Expr isMasked = !keys.unmasked;
  ifThen(isMasked | isRagged(), {scores, totals}, reduceVisible,
         [&] { reduce([&](int, int) { return isMasked.like(1); }); });
}

void TileRegions::applyWeight() {
  scores.map([&](Expr weight, int row, int column) {
    Expr key = keyOf(column);
    return inlineWeight(op, weight, rows[row], key, readTable,
                        terms.recall(op.getWeight(), row, column, loaded));
  });
}

} // namespace attn::nvgpu
