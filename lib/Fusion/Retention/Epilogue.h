// Moves the ops that follow retention's second product into its kernel: a norm
// within each row, a gate, and whatever else is pointwise.

#ifndef ATTN_FUSION_RETENTION_EPILOGUE_H
#define ATTN_FUSION_RETENTION_EPILOGUE_H

#include "lib/Fusion/Scalarizer.h"
#include "mlir/Dialect/Utils/ReshapeOpsUtils.h"

namespace attn {

/// The one op that reads the elements of `tensor`, if it is in the same block.
mlir::Operation *findOnlyReader(mlir::Value tensor);

/// Follows a tensor from reader to reader, and writes an epilogue region for
/// the ops on the way. Transposes and reshapes only rename the coordinates.
class EpilogueBuilder {
public:
  /// `start` holds the kernel's own rows, and `sizes` are its sizes.
  EpilogueBuilder(Builder &outer, mlir::Value start,
                  llvm::ArrayRef<Expr> sizes);

  void scale(double factor);
  /// Applies what `weights` does to `dots`, for the key at query + `offset`.
  void scaleAsOnDiagonal(mlir::Value dots, mlir::Value weights, Expr offset);
  /// Goes on as far as it can. A norm needs the kernel to hold whole rows.
  void absorbReaders(bool hasWholeRows);

  /// The last tensor that the kernel stands for.
  mlir::Value getLast() const { return current; }
  bool hasNorm() const { return normalizes; }

  /// The kernel's destination, and the layout that it is seen through.
  mlir::Value createOutput() const;
  mlir::DenseI64ArrayAttr getLayout() const;
  /// The kernel's result in the shape of `getLast`.
  mlir::Value reshape(mlir::Value result) const;

  /// Fills `region`, unless it would change nothing, and `captures`.
  void finish(mlir::Region &region, mlir::MutableOperandRange captures);

private:
  /// For each dimension of a tensor, the kernel's dimensions that it joins.
  using Dimensions = llvm::SmallVector<mlir::ReassociationIndices>;

  Exprs pointIn(const Dimensions &shape);
  llvm::SmallVector<int64_t> getOrder() const;
  std::optional<Dimensions> followReshape(mlir::Operation *op) const;
  std::optional<Dimensions> followExpand(mlir::tensor::ExpandShapeOp op) const;
  std::optional<Dimensions> followPointwise(mlir::Operation *op) const;
  bool absorb(GroupNormOp norm);

  Builder &outer;
  Exprs sizes;
  mlir::Region body;
  Scalarizer scalarizer;
  mlir::Value current;
  Dimensions dimensions;
  /// The element of `current` at the kernel's coordinates.
  Expr element;
  bool normalizes = false;
};

/// Removes the captures that `region` does not use.
void dropUnusedCaptures(mlir::Region &region,
                        mlir::MutableOperandRange captures);

} // namespace attn

#endif // ATTN_FUSION_RETENTION_EPILOGUE_H
