// The rows of a recurrence's operands. A warp reads or writes one token's row
// at a time, with lane l on columns l, l + 32 and so on. Any strides and types
// will do, and a norm is a few shuffles.

#ifndef ATTN_BACKEND_NVGPU_RECURRENCE_TOKENROWS_H
#define ATTN_BACKEND_NVGPU_RECURRENCE_TOKENROWS_H

#include "lib/Backend/Shared/Chunks.h"

namespace attn::nvgpu {

/// An element, in the type in which it is stored.
Expr loadStored(const Strided &matrix, llvm::ArrayRef<Expr> at);

/// A row on its way from memory. Nothing waits for it until it is unpacked.
class FetchedRow {
public:
  FetchedRow() = default;
  /// The row if it `exists`, and else zeros.
  FetchedRow(const Strided &matrix, Expr row, Expr exists, Expr lane);

  /// The lane's elements as f32, with zeros past the row's end.
  Exprs unpack(Expr lane) const;
  /// The element of a row that has only one.
  Expr single() const { return stored.front().toF32(); }
  Carried carried() { return {stored}; }

private:
  Exprs stored;
  int width = 0;
};

/// `scale`, over √(Σx² + ε) if there is an epsilon.
Expr factorOfRow(llvm::ArrayRef<Expr> row, double scale,
                 const std::optional<llvm::APFloat> &epsilon);

/// Applies the epilogue to the output's row at a position, and stores it.
void finishRow(const ChunkOperands &operands, Expr position, Expr lane,
               llvm::function_ref<Expr(Expr column)> elementAt);

/// The static number of a matrix's columns.
int widthOf(const Strided &matrix);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_RECURRENCE_TOKENROWS_H
