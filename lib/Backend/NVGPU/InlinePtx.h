// Every line of inline PTX that attnc writes itself.

#ifndef ATTN_BACKEND_NVGPU_INLINEPTX_H
#define ATTN_BACKEND_NVGPU_INLINEPTX_H

#include "mlir/IR/PatternMatch.h"

namespace attn::nvgpu {

/// Lowers attn.wgmma and attn.wgmma_wait.
void populateInlinePtxPatterns(mlir::RewritePatternSet &patterns);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_INLINEPTX_H
