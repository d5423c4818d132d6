// The scalar code for one element of a kernel's matrix, and what it would save.

#ifndef ATTN_FUSION_OPERANDCODE_H
#define ATTN_FUSION_OPERANDCODE_H

#include "lib/Fusion/MatchAttention.h"
#include "lib/Fusion/Scalarizer.h"

namespace attn {

/// The walk goes up through pointwise ops, pages, gathers and joins. It stops
/// at numbers that were quantised, and at anything costly.
class OperandCode {
public:
  OperandCode(Builder &outer, const View &matrix);

  /// Whether a kernel can afford it for each tile of queries anew.
  bool isCheap();
  /// Whether it reads fewer bits than the matrix has.
  bool isNarrower();
  /// Whether data says which rows are read, as a page table or a list does.
  bool isGathered();
  bool isJoined() const { return joins; }
  /// Whether the first columns are `other`'s, as far as elements go.
  bool beginsWith(const View &other);

  mlir::Value createPlaceholder() const;
  /// A load region, which takes `getCaptures`.
  mlir::Region &finish();
  llvm::ArrayRef<mlir::Value> getCaptures() const { return code.getCaptures(); }

private:
  Expr elementOf(const View &view);
  double findRate(mlir::Value index, mlir::Value coordinate);

  Builder &outer;
  View matrix;
  mlir::Region region;
  Scalarizer code;
  bool joins = false;
  Expr element;
  llvm::DenseMap<std::pair<mlir::Value, mlir::Value>, double> rates;
};

/// Whether the attention's V is the first columns of its K.
bool hasValueInKey(AttentionOp op);

} // namespace attn

#endif // ATTN_FUSION_OPERANDCODE_H
