// Writes linalg ops on buffers as one-dimensional scf.forall loops. Each
// element is reduced by one task in a fixed order, so no result depends on the
// number of threads.

#ifndef ATTN_LOWERING_LOOPS_LINALGTASKS_H
#define ATTN_LOWERING_LOOPS_LINALGTASKS_H

#include "lib/Emit/Expr.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace attn {

/// The loops of `op` but for those of static size 1.
llvm::SmallVector<unsigned> getLongLoops(mlir::linalg::LinalgOp op);

/// The linalg ops that are in no task yet.
llvm::SmallVector<mlir::linalg::LinalgOp>
findHostOps(mlir::func::FuncOp function);

/// Emits a loop of tasks, moves the builder into it, and gives the task.
Expr enterTasks(Expr count);

/// Emits the loops of one op. Its parallel dimensions number the output's
/// elements in row-major order, and the last of them runs along a row.
class LinalgLoops {
public:
  LinalgLoops(Builder &b, mlir::linalg::LinalgOp op);

  /// A task computes one output element.
  void emitElementTasks();

protected:
  Expr countPoints(llvm::ArrayRef<unsigned> dims);
  /// Sets the coordinates in `dims` from a row-major position among them.
  void setPoint(llvm::ArrayRef<unsigned> dims, Expr position);
  void forEachPoint(llvm::ArrayRef<unsigned> dims, const Carried &carried,
                    llvm::function_ref<void()> body);

  llvm::SmallVector<mlir::Value> getIndices(mlir::OpOperand &operand);
  Exprs loadOutputs();
  void storeOutputs(const Exprs &outputs);
  /// Updates `outputs` by the op's region at the current point.
  void evaluate(Exprs &outputs);
  /// Computes the element at the current point, reducing in registers.
  void emitScalarElement();

  mlir::linalg::LinalgOp op;
  Builder &b;
  /// These leave out the dimensions of static size 1.
  llvm::SmallVector<unsigned> parallels, reductions;
  /// The size of each dimension, and the current coordinate in it.
  Exprs sizes, point;
};

} // namespace attn

#endif // ATTN_LOWERING_LOOPS_LINALGTASKS_H
