// The lowering of attn.product for NVIDIA chips.

#ifndef ATTN_BACKEND_NVGPU_PRODUCT_PRODUCT_H
#define ATTN_BACKEND_NVGPU_PRODUCT_PRODUCT_H

#include "dialect/AttnDialect.h"
#include "lib/Target/Target.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace attn::nvgpu {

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
