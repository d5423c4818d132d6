// Reads the sizes of a function's tensors, and its arithmetic on them, as
// polynomials in the dimensions of its arguments.

#ifndef ATTN_SIZES_FUNCTIONSIZES_H
#define ATTN_SIZES_FUNCTIONSIZES_H

#include "lib/Sizes/SizeAlgebra.h"
#include "lib/Sizes/Sizes.h"
#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace attn {

class FunctionSizes {
public:
  /// Without a function it can only compare sizes.
  explicit FunctionSizes(mlir::func::FuncOp function = {});

  /// Learns which sizes the function requires to be equal, and rewrites its
  /// arithmetic on sizes so that equal ones are one value.
  void simplify();

  /// What is not understood gets a symbol of its own.
  Size of(Extent extent);
  Size of(mlir::OpFoldResult number);
  Sizes ofShape(mlir::Value tensor);

  bool canEmit(const Size &size) const { return algebra.isOfDimensions(size); }
  /// An index, written at the start of the function.
  mlir::OpFoldResult emit(Builder &b, const Size &size);
  /// Any size, written in place from values that may come later in the block.
  Expr emitHere(Builder &b, const Size &size) const;

  /// Drops what is known of ops, which a rewrite may have erased since.
  void forgetOps();

private:
  using Source = std::pair<mlir::Value, int64_t>;

  Size remember(Source source,
                llvm::function_ref<std::optional<Size>()> compute);
  std::optional<Size> compute(Extent extent);
  std::optional<Size> compute(mlir::Operation *op);
  std::optional<Size> compute(mlir::AffineExpr expr,
                              mlir::affine::AffineApplyOp op);
  void learn(mlir::Value condition);
  void replace(mlir::Value number, bool inChecksToo);

  mlir::func::FuncOp function;
  SizeAlgebra algebra;
  /// What each symbol stands for. The first are the arguments' dimensions.
  llvm::SmallVector<Source> sources;
  size_t dimensionCount = 0;
  llvm::DenseMap<Source, Size> known;
  std::map<Size, mlir::OpFoldResult> emitted;
};

} // namespace attn

#endif // ATTN_SIZES_FUNCTIONSIZES_H
