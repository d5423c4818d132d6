// Moves the ops that follow a kernel into it: whatever is pointwise, views, and
// a norm within each row. Attention, retention and products all use this.

#ifndef ATTN_FUSION_EPILOGUE_H
#define ATTN_FUSION_EPILOGUE_H

#include "lib/Fusion/MatchAttention.h"
#include "lib/Fusion/Scalarizer.h"
#include "mlir/Dialect/Utils/ReshapeOpsUtils.h"

namespace attn {

/// The ops that read the elements of `tensor`, and not just its sizes.
llvm::SmallVector<mlir::OpOperand *> findReads(mlir::Value tensor);

/// What a kernel can do with its result. Each includes those before it.
enum class EpilogueReach { Elements, Views, Norms };

struct EpilogueStep {
  mlir::Operation *op;
  /// For each dimension of its result, the kernel's dimensions that it joins.
  llvm::SmallVector<mlir::ReassociationIndices> dimensions;
};

/// The ops after `start`, up to the last whose result is all that the rest of
/// the graph needs. They need not be a chain: GELU reads its input twice.
llvm::SmallVector<EpilogueStep> findEpilogue(const View &start,
                                             EpilogueReach reach);

/// Writes an epilogue region. Views only rename the coordinates.
class EpilogueBuilder {
public:
  /// `start` holds the kernel's own rows, and `sizes` are the kernel's.
  EpilogueBuilder(Builder &outer, const View &start,
                  llvm::ArrayRef<Expr> sizes);

  void scale(double factor);
  /// Applies what `weights` does to `dots`, for the key at query + `offset`.
  void scaleAsOnDiagonal(mlir::Value dots, mlir::Value weights, Expr offset);
  void absorbReaders(EpilogueReach reach);

  /// The last tensor that the kernel stands for.
  mlir::Value getLast() const { return last; }
  /// The kernel's destination, and the layout that it is seen through.
  mlir::Value createOutput() const;
  mlir::DenseI64ArrayAttr getLayout() const;

  /// Fills the kernel's `region`, unless that would change nothing, and its
  /// `captures`. Then the kernel's first result takes the last tensor's place.
  void finish(mlir::Region &region, mlir::MutableOperandRange captures);

private:
  Exprs getPoint();
  Expr normalize(GroupNormOp norm);

  Builder &outer;
  Exprs sizes;
  mlir::Region body;
  Scalarizer scalarizer;
  View start;
  mlir::Value last;
  llvm::SmallVector<mlir::ReassociationIndices> dimensions;
  std::map<mlir::ReassociationIndices, Expr> positions;
  /// The element of `last` at the kernel's coordinates.
  Expr element;
  bool hasNorm = false;
};

} // namespace attn

#endif // ATTN_FUSION_EPILOGUE_H
