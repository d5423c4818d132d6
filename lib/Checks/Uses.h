// Where the elements of a tensor are finally used, past the pointwise ops that
// may still drop some of them.

#ifndef ATTN_CHECKS_USES_H
#define ATTN_CHECKS_USES_H

#include "dialect/AttnDialect.h"
#include "llvm/ADT/MapVector.h"

namespace attn {

/// A tensor of which every element is used, and the hazards that lead to it.
struct Sink {
  /// Pointwise ops and attn.paged.
  llvm::SetVector<mlir::Operation *> sources;
  /// Products on the way, whose right side has such a source.
  llvm::SetVector<MatmulOp> keyProducts;
  /// Whether the right side of the product after the softmax has one.
  bool hasValues = false;
};

/// By the tensor and, if it is an attention's scores, the product with V.
using Sinks = llvm::MapVector<std::pair<mlir::Value, MatmulOp>, Sink>;

Sinks findSinks(llvm::ArrayRef<mlir::Operation *> sources);

} // namespace attn

#endif // ATTN_CHECKS_USES_H
