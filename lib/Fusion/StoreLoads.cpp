#include "lib/Fusion/StoreLoads.h"

#include "dialect/Loads.h"
#include "dialect/MapTensors.h"
#include "dialect/ScoreRegions.h"
#include "dialect/Tensors.h"
#include "lib/Fusion/ScalarRegions.h"

using namespace mlir;

namespace attn {

/// As in a kernel, an index that the checks have let pass is clamped.
static Expr readClamped(ReadOp read, Expr tensor, ArrayRef<Expr> indices) {
  Exprs at;
  for (auto [index, size] :
       llvm::zip_equal(indices, sizesOf(tensor.builder(), tensor)))
    at.push_back(clamp(index.toIndex(), 0, size - 1));
  return readTensor(read, tensor, at);
}

void storeLoad(LoadRegions op, unsigned operand) {
  Builder b(op.getLoc(), op);
  Region &region = *op.getLoad(operand);
  Value matrix = op->getOperand(operand), empty = createEmptyLike(b, matrix);
  op->setOperand(operand, mapTensors(b, {}, whole(empty), [&](Elements x) {
                   Exprs point = getPoint(b, empty);
                   IRMapping values;
                   bindRegion(values, region, {}, ArrayRef(point).drop_back(),
                              point.back(),
                              OperandRange(op.getCapturesMutable()));
                   return inlineResults(b, region, values, readClamped)
                       .front()
                       .to(x[0].type());
                 }));
  region.getBlocks().clear();
  eraseUnusedCaptures(op.getCapturesMutable(), findCapturingRegions(op));
}

void storeLoads(Operation *root) {
  root->walk([](LoadRegions op) {
    for (unsigned operand : llvm::seq(op.countMatrices()))
      if (op.getLoad(operand) && op->getNumResults() > 0)
        storeLoad(op, operand);
  });
  // Only their sizes are still asked for.
  root->walk([](PlaceholderOp op) {
    IRRewriter(op).replaceOpWithNewOp<tensor::EmptyOp>(op, op.getType(),
                                                       op.getSizes());
  });
}

} // namespace attn
