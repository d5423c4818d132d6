// The kernels that read packed codes.

#ifndef ATTN_BACKEND_CPU_PRODUCT_CODES_CODEDWEIGHTS_H
#define ATTN_BACKEND_CPU_PRODUCT_CODES_CODEDWEIGHTS_H

#include "lib/Backend/CPU/Product/Decoder.h"
#include "lib/Emit/Strided.h"

namespace attn::cpu {

/// `slabs` are those of the run's output.
std::unique_ptr<Decoder> decodeCodes(const Strided &slabs, const Simd &simd,
                                     const RunOfColumns &run);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_PRODUCT_CODES_CODEDWEIGHTS_H
