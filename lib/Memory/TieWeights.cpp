#include "lib/Memory/TieWeights.h"

#include "lib/Emit/WeightStore.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;

namespace attn {

/// Compares block by block, so that little of either is in memory.
static bool holdsSame(ElementsAttr table, ElementsAttr matrix,
                      bool isTransposed) {
  ArrayRef<int64_t> shape = table.getShapedType().getShape();
  int64_t rows = shape[0], columns = shape[1];
  if (matrix.getShapedType() !=
      table.getShapedType().clone({shape[isTransposed], shape[!isTransposed]}))
    return false;
  ArrayRef<char> lhs = getStoredBytes(table), rhs = getStoredBytes(matrix);
  int64_t size = std::ssize(lhs) / rows / columns;
  int64_t rowStep = isTransposed ? size : columns * size;
  int64_t columnStep = isTransposed ? rows * size : size;
  int64_t height = llvm::divideCeilSigned(kPieceBytes, columns * size);
  int64_t width = llvm::divideCeilSigned(kPieceBytes, columnStep);
  bool isSame = true;
  for (int64_t top = 0; top < rows && isSame; top += height)
    for (int64_t left = 0; left < columns && isSame; left += width) {
      int64_t bottom = std::min(top + height, rows);
      int64_t right = std::min(left + width, columns);
      const char *own = lhs.data(), *other = rhs.data();
      for (int64_t i = top; i < bottom && isSame; ++i)
        for (int64_t j = left; j < right && isSame; ++j)
          isSame = std::memcmp(own + (i * columns + j) * size,
                               other + i * rowStep + j * columnStep, size) == 0;
      dropPages(table.getContext(), lhs);
      dropPages(table.getContext(), rhs);
    }
  return isSame;
}

static bool tie(arith::ConstantOp table, arith::ConstantOp matrix,
                bool isTransposed) {
  if (!holdsSame(cast<ElementsAttr>(table.getValue()),
                 cast<ElementsAttr>(matrix.getValue()), isTransposed))
    return false;
  if (table->isBeforeInBlock(matrix))
    matrix->moveBefore(table);
  if (isTransposed)
    for (Operation *user : llvm::to_vector(table->getUsers())) {
      ValueRange at = cast<tensor::ExtractOp>(user).getIndices();
      user->setOperands({table.getResult(), at[1], at[0]});
    }
  table.replaceAllUsesWith(matrix.getResult());
  table.erase();
  return true;
}

void tieWeights(ModuleOp module) {
  for (auto function : module.getOps<func::FuncOp>()) {
    SmallVector<arith::ConstantOp> tables, matrices;
    for (auto op : function.getOps<arith::ConstantOp>())
      if (staysOutside(op.getValue()) &&
          cast<ShapedType>(op.getType()).getRank() == 2)
        (llvm::all_of(op->getUsers(), llvm::IsaPred<tensor::ExtractOp>)
             ? tables
             : matrices)
            .push_back(op);
    for (arith::ConstantOp table : tables)
      for (arith::ConstantOp matrix : matrices)
        if (tie(table, matrix, /*isTransposed=*/false) ||
            tie(table, matrix, /*isTransposed=*/true))
          break;
  }
}

} // namespace attn
