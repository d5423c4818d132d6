// No weight function is known by name. Each condition is tried both ways, and
// the region is evaluated on intervals: sigmoid(−inf) and max(−eˣ, 0) are 0
// whatever else is true.

#include "lib/Fusion/PeelZeros.h"

#include "lib/Analysis/RegionValues.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Fusion/Spans.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;

namespace attn {

/// The comparisons that hold just where `condition` does not.
static SmallVector<Value> findOpposites(Value condition) {
  SmallVector<Value> opposites;
  if (auto own = condition.getDefiningOp<arith::CmpIOp>())
    for (auto other : own->getBlock()->getOps<arith::CmpIOp>())
      if (other.getPredicate() == arith::invertPredicate(own.getPredicate()) &&
          llvm::equal(other->getOperands(), own->getOperands()))
        opposites.push_back(other);
  return opposites;
}

/// Whether a key adds nothing if `condition` is as given.
static bool addsNothing(AttentionOp op, Value condition, bool holds) {
  DenseMap<Value, Span> spans;
  spans[condition] = {double(holds), double(holds)};
  for (Value opposite : findOpposites(condition))
    spans[opposite] = {double(!holds), double(!holds)};
  auto spanOf = [&](Value value) {
    return spans.lookup_or(value, unknownSpan(value));
  };
  Block &score = op.getScore().front();
  for (Operation &inner : score.without_terminator())
    spans.try_emplace(
        inner.getResult(0),
        evaluateOnSpans(&inner,
                        llvm::map_to_vector(inner.getOperands(), spanOf)));
  ValueRange yielded = score.getTerminator()->getOperands();
  double neutral = op.getReduction() == RowReduction::Max ? -INFINITY : 0;
  return spanOf(yielded.back()).is(neutral) &&
         (yielded.size() == 1 || spanOf(yielded.front()).is(0));
}

static bool peelOne(AttentionOp op) {
  Block &score = op.getScore().front();
  RegionValues values(op.getScore(), op.getRank());
  SmallVector<Value> candidates(score.getArguments());
  for (Operation &inner : score.without_terminator())
    candidates.push_back(inner.getResult(0));
  for (Value value : candidates) {
    if (!value.getType().isInteger(1) || value.use_empty() || asNumber(value) ||
        values.usesScore(value))
      continue;
    for (bool visible : {true, false}) {
      if (!addsNothing(op, value, !visible) || addsNothing(op, value, visible))
        continue;
      Builder b(op.getLoc(), score.getTerminator());
      Expr condition(b, value);
      addToMask(op, (visible ? condition : !condition).value());
      // Where the score still matters, the condition is known.
      b.setInsertionPointToStart(&score);
      for (Value opposite : findOpposites(value))
        opposite.replaceAllUsesWith(condition.like(!visible));
      value.replaceAllUsesWith(condition.like(visible));
      simplifyRegions(op);
      return true;
    }
  }
  return false;
}

void peelZeros(AttentionOp op) {
  while (!op.getScore().empty() && peelOne(op)) {
  }
}

} // namespace attn
