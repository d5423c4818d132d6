// The kernels of attn.product. Each function emits the host's part and the
// launch.

#ifndef ATTN_BACKEND_NVGPU_PRODUCT_PRODUCTKERNELS_H
#define ATTN_BACKEND_NVGPU_PRODUCT_PRODUCTKERNELS_H

#include "dialect/ProductOps.h"
#include "lib/Backend/NVGPU/KernelBuilder.h"
#include "lib/Target/Target.h"

namespace attn::nvgpu {

/// On mma.sync, with small tiles if there are few rows.
void launchMmaProduct(KernelBuilder &kernel, ProductOp op, const Chip &chip,
                      bool isFew);

/// For few rows, and computed weights that lie along the depth.
bool suitsStreaming(ProductOp op);
void launchStreamingProduct(KernelBuilder &kernel, ProductOp op);

bool suitsWgmma(ProductOp op, const Chip &chip);
void launchWgmmaProduct(KernelBuilder &kernel, ProductOp op, const Chip &chip);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_PRODUCT_PRODUCTKERNELS_H
