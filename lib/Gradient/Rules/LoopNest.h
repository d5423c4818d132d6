#ifndef ATTN_GRADIENT_RULES_LOOPNEST_H
#define ATTN_GRADIENT_RULES_LOOPNEST_H

#include "dialect/MapTensors.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/IR/IRMapping.h"

namespace attn {

/// Writes a linalg.generic over the loops of `op`, body first. Only the inputs
/// that the body uses become operands, so that no other has to be saved.
class LoopNest {
public:
  /// Copies the body of `op`, and leaves `b` after the copy.
  LoopNest(Builder &b, mlir::linalg::LinalgOp op);

  Expr copyOf(mlir::Value value) { return {b, values.lookupOrDefault(value)}; }
  Expr index(int64_t loop) {
    return {b, mlir::linalg::IndexOp::create(b, loop)};
  }
  Expr read(mlir::Value tensor, mlir::AffineMap map);
  /// Runs `make` in front of the op.
  auto outside(auto make) {
    mlir::OpBuilder::InsertionGuard guard(b);
    b.restoreInsertionPoint(start);
    return make();
  }
  /// `update` gives an element of `output` from its earlier value.
  mlir::Value finish(const Indexed &output,
                     llvm::function_ref<Expr(Expr)> update);

  llvm::SmallVector<mlir::OpFoldResult> sizes;

private:
  Builder &b;
  mlir::linalg::LinalgOp op;
  mlir::OpBuilder::InsertionGuard guard;
  mlir::OpBuilder::InsertPoint start;
  mlir::Region body;
  mlir::IRMapping values;
  llvm::SmallVector<std::pair<mlir::Value, mlir::AffineMap>> inputs;
};

} // namespace attn

#endif // ATTN_GRADIENT_RULES_LOOPNEST_H
