// Turns the products that one score reads into the Q and K of one attention.

#ifndef ATTN_FUSION_JOINPRODUCTS_H
#define ATTN_FUSION_JOINPRODUCTS_H

#include "lib/Fusion/MatchAttention.h"
#include "lib/Fusion/MatrixCode.h"
#include "lib/Target/Backend.h"

namespace attn {

struct Factors {
  View query, key;
  double scale = 1;
  /// The widths of the products that lie side by side in Q and K.
  llvm::SmallVector<int64_t> segments;
  /// The graph's tensors that Q and K are made of, and their products.
  llvm::SmallVector<mlir::Value> inputs;
  llvm::SmallVector<mlir::Operation *> products;
  /// The products that are captured since they are smaller than their K.
  llvm::SmallVector<mlir::Operation *> small;
};

/// Replaces the stand-ins of `matrix`, which must all be products. The widest
/// becomes the region's first argument. Any other is computed in the region if
/// it is narrow, becomes a further argument if it can, and else is captured.
/// `extents` are the sizes along the code's coordinates.
Factors joinProducts(Builder &b, MatrixCode &matrix,
                     llvm::ArrayRef<Extent> extents, const Backend &backend);

/// q₁·k₁ + q₂·k₂ is one product of the joined Q and K.
void addUpSegments(AttentionOp op);

} // namespace attn

#endif // ATTN_FUSION_JOINPRODUCTS_H
