// A computed operand whose stored fp8 numbers tensor cores can multiply as they
// are, leaving the scales to the sums.

#ifndef ATTN_BACKEND_NVGPU_SCALEDBYTES_H
#define ATTN_BACKEND_NVGPU_SCALEDBYTES_H

#include "dialect/AttnDialect.h"
#include "lib/Emit/Strided.h"

namespace attn::nvgpu {

/// A load region that reads an fp8 table at the element's own coordinates, and
/// multiplies that by a scale, which may be any code. The table's rows are
/// whole chunks.
class ScaledBytes {
public:
  /// One for each matrix of `op`, or none.
  static llvm::SmallVector<ScaledBytes, 0> matchAll(LoadRegions op);

  mlir::Type getType() const { return read.getType(); }
  /// The capture that holds the numbers.
  mlir::OpOperand &getTable() const;
  /// Those numbers, with the operand's dimensions.
  Strided getMemory(Builder &b) const;

  /// The scale is the same in each block of so many positions along `axis`. It
  /// is 0 if the scale is the same at all.
  int64_t findPeriod(unsigned axis) const;
  bool isConstantIn(unsigned axis, int64_t block) const {
    return findPeriod(axis) % block == 0;
  }
  Expr scaleAt(llvm::ArrayRef<Expr> point) const;

private:
  static std::optional<ScaledBytes> match(LoadRegions op, unsigned operand);

  mutable LoadRegions op;
  unsigned operand = 0;
  mlir::Region *region = nullptr;
  mutable ReadOp read;
  /// For each dimension of the operand, that of the table, or −1 for none.
  llvm::SmallVector<int> layout;
  llvm::SmallVector<mlir::Value> factors;
};

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_SCALEDBYTES_H
