#include "lib/Emit/Scope.h"

#include "dialect/AttnDialect.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Iterators.h"

using namespace mlir;

namespace attn {

Scope::Scope(ModuleOp module) : module(module) {
  if (isStandalone())
    return;
  DenseSet<Operation *> downstream;
  module.walk<WalkOrder::PreOrder>([&](Operation *op) {
    if (isa_and_present<AttnDialect>(op->getDialect())) {
      downstream.insert(op);
      return WalkResult::skip();
    }
    bool isDownstream = llvm::any_of(op->getOperands(), [&](Value operand) {
      return downstream.contains(operand.getDefiningOp());
    });
    if (isDownstream)
      downstream.insert(op);
    if (!isDownstream || !isa<tensor::DimOp>(op))
      foreign[op] = !op->use_empty();
    return WalkResult::advance();
  });
}

SmallVector<Operation *> Scope::getOps() const {
  SmallVector<Operation *> ops;
  module->getRegion(0).walk([&](Operation *op) {
    if (contains(op))
      ops.push_back(op);
  });
  return ops;
}

void Scope::eraseUnused() {
  module->getRegion(0).walk<WalkOrder::PostOrder, ReverseIterator>(
      [&](Operation *op) {
        if ((!contains(op) && !foreign.at(op)) || !isOpTriviallyDead(op))
          return;
        op->walk([&](Operation *inner) { foreign.erase(inner); });
        op->erase();
      });
}

bool usesBuffers(Operation *op) {
  auto visit = [](Operation *inner) {
    return llvm::any_of(inner->getOperandTypes(), llvm::IsaPred<BaseMemRefType>)
               ? WalkResult::interrupt()
               : WalkResult::advance();
  };
  return op->walk(visit).wasInterrupted();
}

} // namespace attn
