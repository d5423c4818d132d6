// Runs a load region for one row of a tile, column by column.

#ifndef ATTN_BACKEND_NVGPU_LOADS_ROWCODE_H
#define ATTN_BACKEND_NVGPU_LOADS_ROWCODE_H

#include "lib/Backend/NVGPU/Loads/BitField.h"
#include "lib/Backend/NVGPU/Loads/LoadPlan.h"

#include <map>

namespace attn::nvgpu {

/// Each value is emitted when it is first needed, and remembered. So code in a
/// branch takes a copy of this.
class RowCode {
public:
  /// Every read goes to global memory.
  RowCode(const LoadPlan &plan, llvm::ArrayRef<Expr> point);
  /// Reads take what has been staged for the tile's `row`, or is `held`.
  void takeStaged(Expr staging, Expr row, llvm::ArrayRef<Expr> held);

  /// The f32 that the region yields, or 0 past the end of the operand.
  Expr elementAt(int column);
  Expr valueAt(mlir::Value value, int column);
  /// False if the row cannot need what lies behind these guards, in `table`.
  Expr mayNeed(llvm::ArrayRef<Guard> guards, mlir::Value table);

private:
  Expr compute(mlir::Value value, int column);
  Expr read(ReadOp read, int column);
  std::optional<BitField> fieldAt(mlir::Value value, int column);
  std::optional<BiasedNumber> integerAt(mlir::Value integer, int column,
                                        bool isSigned);
  std::optional<BiasedNumber> numberAt(mlir::Value converted, int column);
  std::optional<Expr> convertBits(mlir::Operation &op, int column);
  Expr loadWord(size_t box, int word);

  const LoadPlan &plan;
  Builder &b;
  bool isStaged = false;
  llvm::DenseMap<mlir::Value, Expr> arguments;
  /// How many columns the operand has from the first on, if that may be few.
  std::optional<Expr> width;
  Exprs held, boxStarts;
  llvm::DenseMap<std::pair<mlir::Value, int>, Expr> values;
  llvm::DenseMap<mlir::Attribute, Expr> numbers;
  /// By the op and its operands, which many columns have in common.
  std::map<llvm::SmallVector<const void *, 4>, Expr> emitted;
  llvm::DenseMap<std::pair<size_t, int>, Expr> words, elements;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_LOADS_ROWCODE_H
