// Weights that load regions compute, whatever those do.

#ifndef ATTN_BACKEND_CPU_PRODUCT_LOADEDWEIGHTS_H
#define ATTN_BACKEND_CPU_PRODUCT_LOADEDWEIGHTS_H

#include "lib/Backend/CPU/Product/Decoder.h"

namespace attn::cpu {

/// Some of the weights of `op` may be stored.
std::unique_ptr<Decoder> decodeLoads(ProductOp op, const Simd &simd,
                                     const RunOfColumns &run);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_PRODUCT_LOADEDWEIGHTS_H
