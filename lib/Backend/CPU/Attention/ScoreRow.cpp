#include "lib/Backend/CPU/Attention/ScoreRow.h"

using namespace mlir;

namespace attn::cpu {

ScoreRow::ScoreRow(const Task &task, ArrayRef<Buffer> products,
                   const TermTable &terms, Expr row, const Keys &keys)
    : task(task), b(task.b), lanes(task.simd.lanes), products(products),
      scores(products.front()), terms(terms), row(row), keys(keys),
      top(floatVector(b, lanes, hiddenScore)),
      coordinates(task.coordinatesOf(row)) {}

Expr ScoreRow::applyScoreAndMask() {
  Reducer reducer = task.normalizer->reducer;
  Expr reduced = floatVector(b, lanes, reducer.identity());
  IRMapping known = recall(task.op.getScore());
  forLoop(b, 0, keys.count, lanes, {top, reduced}, [&](Expr slot) {
    KeyLanesReader reader = readerAt(slot);
    Expr key = reader.firstKey + laneNumbers(b, lanes);
    Exprs own = llvm::map_to_vector<4>(products, [&](const Buffer &segment) {
      return segment.load({row, slot}, lanes);
    });
    Score score = inlineScore(task.op, own, coordinates, key, reader, known);
    auto hideUnless = [&](Expr visible) {
      score.value = select(visible, score.value, task.normalizer->hiddenScore);
      if (score.term)
        *score.term = select(visible, *score.term, reducer.identity());
    };
    hideUnless(key < keys.begin + keys.count.toI32());
    ifThen(keys.masked, {score},
           [&] { hideUnless(inlineMask(task.op, coordinates, key, reader)); });
    scores.store(score.value, {row, slot});
    top = higher(top, score.value);
    if (score.term)
      reduced = reducer(reduced, *score.term);
  });
  return reduced;
}

Rows ScoreRow::maxOfRows(const Rows &floor) {
  return {higher(floor.front(), highestEverywhere(top))};
}

Rows ScoreRow::weighAndSum(const Rows &sums,
                           function_ref<Expr(Expr, size_t)> weigh) {
  Expr added = floatVector(b, lanes, 0);
  IRMapping known = recall(task.op.getWeight());
  forLoop(b, 0, keys.count, lanes, {added}, [&](Expr slot) {
    Expr weights = weigh(scores.load({row, slot}, lanes), 0);
    KeyLanesReader reader = readerAt(slot);
    scores.store(inlineWeight(task.op, weights, coordinates,
                              reader.firstKey + laneNumbers(b, lanes), reader,
                              known),
                 {row, slot});
    added = added + weights;
  });
  return {sums.front() + added};
}

KeyLanesReader ScoreRow::readerAt(Expr slot) const {
  return {keys.begin + slot.toI32(), lanes};
}

IRMapping ScoreRow::recall(Region &region) const {
  IRMapping known;
  terms.recall(known, region, row);
  return known;
}

} // namespace attn::cpu
