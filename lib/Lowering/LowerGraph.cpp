// Lowers what did not fuse to linalg, one op at a time. In f64 this is also the
// reference, so it is deliberately plain.

#include "dialect/MapTensors.h"
#include "lib/Checks/Hazards.h"
#include "lib/Emit/GraphPass.h"
#include "lib/Fusion/ExpandLayers.h"
#include "lib/Lowering/Plain.h"
#include "lib/Sizes/Sizes.h"

namespace attn {
#define GEN_PASS_DEF_LOWERGRAPHPASS
#include "attn/Passes.h.inc"

using namespace mlir;

static Value lowerPointwise(Builder &b, Pointwise op) {
  Value result = op->getResult(0);
  Loops loops = loopsOf(result);
  SmallVector<Indexed> inputs;
  for (auto [i, operand] : llvm::enumerate(op->getOperands()))
    if (isa<TensorType>(operand.getType()))
      inputs.emplace_back(
          operand, ArrayRef(loops).drop_back(op.getSkippedDimensions(i)));
  Indexed output = destinationFor(b, result, op->getOperand(0));
  return mapTensors(b, inputs, output, [&](Elements x) {
    Exprs operands = wrap(b, op->getOperands());
    for (Expr &operand : operands)
      if (isa<TensorType>(operand.type()))
        operand = x.consume_front();
    auto hoist = [&](function_ref<Expr(Builder &)> compute) {
      OpBuilder::InsertionGuard guard(b);
      b.setInsertionPoint(b.getInsertionBlock()->getParentOp());
      return compute(b);
    };
    Exprs point = op.needsCoordinates() ? getPoint(b, result) : Exprs();
    return Expr(b, op.computeElement({operands, point, hoist}));
  });
}

static Value lowerElementwise(Builder &b, Operation *op) {
  Value result = op->getResult(0);
  SmallVector<Indexed> inputs;
  for (Value operand : op->getOperands())
    inputs.emplace_back(operand, loopsOf(result));
  Value scores = op->getOperand(isa<arith::SelectOp>(op) ? 1 : 0);
  return mapTensors(
      b, inputs, destinationFor(b, result, scores), [&](Elements x) {
        Operation *scalar =
            clone(b, op, getElementTypeOrSelf(result), unwrap(x.drop_back()));
        return Expr(b, scalar->getResult(0));
      });
}

Value lowerToMap(Builder &b, Operation *op) {
  auto pointwise = dyn_cast<Pointwise>(op);
  return pointwise ? lowerPointwise(b, pointwise) : lowerElementwise(b, op);
}

static void lowerOp(Operation *op) {
  Builder b(op->getLoc(), op->getNextNode());
  SmallVector<Value> results;
  if (auto decomposable = dyn_cast<Decomposable>(op))
    results = decomposable.decompose(b);
  else
    results = {lowerToMap(b, op)};
  // Destinations ask the op for its sizes, so it stays until they are resolved.
  op->replaceUsesWithIf(results, [](OpOperand &use) {
    return !isa<tensor::DimOp>(use.getOwner());
  });
}

/// An index out of range is checked apart, and the read must still be safe.
static void clampIndices(tensor::ExtractOp op) {
  Builder b(op.getLoc(), op);
  for (auto [index, size] :
       llvm::zip_equal(op.getIndicesMutable(), sizesOf(b, op.getTensor())))
    index.set(clamp(Expr(b, index.get()), 0, size - 1));
}

namespace {

struct LowerGraphPass : impl::LowerGraphPassBase<LowerGraphPass> {
  void runOnOperation() override {
    Scope scope(getOperation());
    expandLayerOps(scope);
    // Users first, so that each op still sees what produces its operands.
    SmallVector<Operation *> ops = scope.getOps();
    for (Operation *op : llvm::reverse(ops))
      if (isa<Decomposable, Pointwise>(op) || isElementwiseOnTensors(op))
        lowerOp(op);
    for (Operation *op : scope.getOps())
      if (auto extract = dyn_cast<tensor::ExtractOp>(op))
        clampIndices(extract);
    resolveSizes(scope);
    llvm::for_each(scope.getOps(), makeTotal);
  }
};

} // namespace
} // namespace attn
