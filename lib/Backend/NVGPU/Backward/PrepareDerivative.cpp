#include "lib/Backend/NVGPU/Backward/PrepareDerivative.h"

#include "dialect/Axes.h"
#include "lib/Backend/NVGPU/Attention/KeyLoops.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/Shared/PairCode.h"
#include "mlir/Analysis/TopologicalSortUtils.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

#include <numbers>

using namespace mlir;

namespace attn::nvgpu {

static void yieldWhatIsUsed(Builder &b, const PairCode &code) {
  PartialBackwardOp op = code.op;
  Exprs results =
      wrap(b, ownGradientOf(op) ? ValueRange(code.dx) : ValueRange());
  if (op.getValueGradient())
    results.emplace_back(b, code.weight);
  for (AccumulateOp sum : code.accumulations)
    results.emplace_back(b, sum.getTerm());
  // A score may hide a key too, and what that key holds may be NaN.
  if (!op.isUnnormalized() && !op.getScore().empty())
    for (Expr &result : results)
      if (result.value() != code.p)
        result = select(equal(Expr(b, code.p), 0), 0, result);
  code.region.front().back().setOperands(unwrap(results));
}

/// The forward kernel scaled the same product in another way, and exp would
/// make much of the last bits of a large score. So one within those bits of the
/// shift is the shift. What a bias adds, such as a finite mask, is rounded
/// alike.
static Expr subtractShift(Builder &b, const PairCode &code, Expr shift) {
  constexpr double kRounding = 0x1p-21;
  Expr size = magnitude(shift);
  if (!PartialBackwardOp(code.op).getScore().empty())
    size = min(size, magnitude({b, code.products.front()}));
  Expr difference = Expr(b, code.score) - shift;
  return select(magnitude(difference) < size * kRounding, 0, difference);
}

/// Replaces the arguments p and ds by their equations.
static void computeSoftmax(Builder &b, const PairCode &code,
                           ArrayRef<Expr> statistics) {
  Value p = code.score, ds = code.dw;
  if (!code.op.isUnnormalized()) {
    Expr lowered = subtractShift(b, code, statistics[0]);
    p = exp2(fma(lowered, std::numbers::log2e, statistics[1]));
    ds = Expr(b, p) * (Expr(b, code.dp) - statistics[2]);
  }
  Value(code.p).replaceAllUsesWith(p);
  Value(code.ds).replaceAllUsesWith(ds);
}

static void transpose(PartialBackwardOp op, Region &region) {
  if (region.empty())
    return;
  auto own = region.getArguments().drop_back(op.getCaptures().size());
  Value query = atRows(own), key = atColumns(own);
  for (Operation &inner : region.front())
    for (OpOperand &operand : inner.getOpOperands())
      if (operand.get() == query || operand.get() == key)
        operand.set(operand.get() == query ? key : query);
}

void prepareDerivative(PartialBackwardOp op) {
  PairCode code(op);
  Block &block = code.region.front();
  Builder b(op.getLoc(), block.getTerminator());
  unsigned count = op.getProductCount();
  Exprs statistics;
  for (unsigned i = 0; i < statisticCount; ++i)
    statistics.emplace_back(b,
                            block.insertArgument(count + kDerivativeFloats + i,
                                                 b.getF32Type(), b.getLoc()));
  yieldWhatIsUsed(b, code);
  computeSoftmax(b, code, statistics);
  block.eraseArguments(count, 2);
  for (Value product : code.products)
    if (Value x = Expr(b, product) * op.getScale().convertToDouble();
        x != product)
      product.replaceAllUsesExcept(x, x.getDefiningOp());
  sortTopologically(&block);
  // They must stay in the order of their terms.
  for (AccumulateOp sum : code.accumulations)
    sum->moveBefore(block.getTerminator());
  for (Operation &inner : llvm::make_early_inc_range(llvm::reverse(block)))
    if (isOpTriviallyDead(&inner))
      inner.erase();

  allowFastInstructions(block.getArguments().take_front(count + 1),
                        getElementTypeOrSelf(op.getQuery()),
                        op.isUnnormalized());

  if (!op.getStreamsKeys()) {
    transpose(op, code.region);
    transpose(op, op.getMask());
  }
}

} // namespace attn::nvgpu
