// Products with Arm's matrix instruction for bf16.

#ifndef ATTN_BACKEND_CPU_MICROKERNEL_BFMMLA_H
#define ATTN_BACKEND_CPU_MICROKERNEL_BFMMLA_H

#include "lib/Backend/CPU/MicroKernel/MicroKernel.h"

namespace attn::cpu {

/// Each of its registers is a square: two rows or two columns of two words, or
/// two rows of two sums.
constexpr int64_t bfmmlaSide = 2;

RegisterTile multiplyWithBfmmla(const BlockProduct &product,
                                const WordFormat &format);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_MICROKERNEL_BFMMLA_H
