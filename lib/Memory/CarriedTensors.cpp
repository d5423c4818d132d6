#include "lib/Memory/CarriedTensors.h"

#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;

static LogicalResult takeFirstSize(tensor::DimOp op,
                                   PatternRewriter &rewriter) {
  auto argument = dyn_cast<BlockArgument>(op.getSource());
  auto loop = dyn_cast<scf::ForOp>(argument ? argument.getOwner()->getParentOp()
                                            : op.getSource().getDefiningOp());
  if (!loop)
    return rewriter.notifyMatchFailure(op, "no loop carries the tensor");
  OpOperand *first = argument
                         ? loop.getTiedLoopInit(argument)
                         : loop.getTiedLoopInit(cast<OpResult>(op.getSource()));
  rewriter.modifyOpInPlace(op,
                           [&] { op.getSourceMutable().assign(first->get()); });
  return success();
}

void attn::addCarriedSizePatterns(RewritePatternSet &patterns) {
  patterns.add(takeFirstSize);
}

/// Whether `tensor` may lie in the buffer of another carried one than `own`.
static bool mayLieInAnother(Value tensor, BlockArgument own) {
  while (auto result = dyn_cast<OpResult>(tensor)) {
    Operation *op = result.getOwner();
    if (isa<tensor::EmptyOp, tensor::GenerateOp, tensor::PadOp>(op) ||
        op->getNumOperands() == 0)
      return false;
    if (auto dps = dyn_cast<DestinationStyleOpInterface>(op))
      tensor = dps.getTiedOpOperand(result)->get();
    else if (op->getNumRegions() == 0 && op->getNumResults() == 1 &&
             isa<tensor::TensorDialect>(op->getDialect()))
      tensor = op->getOperand(0);
    else
      return true;
  }
  return tensor != own && tensor.getParentBlock() == own.getOwner();
}

static void copyCarried(scf::ForOp loop) {
  Operation *yield = loop.getBody()->getTerminator();
  ImplicitLocOpBuilder b(yield->getLoc(), yield);
  SmallVector<std::pair<OpOperand *, BlockArgument>> changed;
  for (auto [next, old] :
       llvm::zip_equal(yield->getOpOperands(), loop.getRegionIterArgs()))
    if (isa<RankedTensorType>(old.getType()) && next.get() != old)
      changed.emplace_back(&next, old);

  // Tensors that trade places are all read before any is overwritten.
  for (auto [next, old] : changed)
    if (changed.size() > 1 && mayLieInAnother(next->get(), old))
      next->set(bufferization::AllocTensorOp::create(
          b, cast<RankedTensorType>(old.getType()), ValueRange(), next->get()));
  for (auto [next, old] : changed)
    next->set(linalg::CopyOp::create(b, next->get(), Value(old)).getResult(0));
}

void attn::copyCarriedTensors(Operation *root) { root->walk(copyCarried); }
