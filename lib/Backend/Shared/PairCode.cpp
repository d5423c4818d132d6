#include "lib/Backend/Shared/PairCode.h"

#include "dialect/ScoreRegions.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"

using namespace mlir;

namespace attn {

PairCode::PairCode(PartialBackwardOp op) : op(op), region(op.getDerivative()) {
  IRRewriter b(op.getContext());
  size_t count = op.getProductCount();
  if (region.empty()) {
    addIdentityBody(b, region);
    region.front().back().setOperand(0, region.getArgument(count));
  }
  ValueRange arguments = region.getArguments();
  products = arguments.take_front(count);
  ds = arguments[count];
  p = arguments[count + 1];
  dw = arguments[count + 2];

  Operation *yield = region.front().getTerminator();
  b.setInsertionPoint(yield);
  auto append = [&](Region &from, SmallVector<Value> own) {
    Value result = own.front();
    if (!from.empty()) {
      llvm::append_range(own, arguments.drop_front(count + kDerivativeFloats));
      IRMapping copies;
      copies.map(from.getArguments(), own);
      for (Operation &inner : from.front().without_terminator())
        b.clone(inner, copies);
      result = copies.lookupOrDefault(from.front().back().getOperand(0));
    }
    yield->insertOperands(yield->getNumOperands(), result);
  };
  append(op.getScore(), products);
  append(op.getWeight(), {p});
  append(op.getWeight(), {dw});
  DominanceInfo dominance;
  eliminateCommonSubExpressions(b, dominance, op);

  ValueRange results = yield->getOperands();
  dx = results.take_front(count);
  score = results[count];
  weight = results[count + 1];
  dp = results[count + 2];
  accumulations = llvm::to_vector(region.getOps<AccumulateOp>());
}

void PairCode::bind(IRMapping &known, ArrayRef<Expr> row, Expr key) const {
  bindRegion(known, region, {}, row, key, op.getCaptures());
}

} // namespace attn
