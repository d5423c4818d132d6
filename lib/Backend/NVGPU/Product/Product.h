// The lowering of attn.product for NVIDIA chips.

#ifndef ATTN_BACKEND_NVGPU_PRODUCT_PRODUCT_H
#define ATTN_BACKEND_NVGPU_PRODUCT_PRODUCT_H

#include "dialect/AttnDialect.h"
#include "lib/Target/Target.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace attn::nvgpu {

/// Whether a tile can hold whole heads of this width, to rotate them.
bool canRotate(int64_t headWidth);

/// A parallel loop whose body is the code of one block.
struct BlockLoop {
  mlir::scf::ForallOp loop;
  int threads, sharedBytes;
  llvm::StringRef kind;
};

/// Replaces `op` by a loop for few rows and a loop for many, of which each call
/// runs one.
mlir::FailureOr<llvm::SmallVector<BlockLoop>> expandProduct(ProductOp op,
                                                            const Chip &chip);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_PRODUCT_PRODUCT_H
