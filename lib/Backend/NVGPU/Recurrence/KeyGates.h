// A gate for each key channel does not commute with a product over those
// channels, so it is applied to Q and K. Every factor here is a product of
// decays: nothing is divided, and nothing overflows.

#ifndef ATTN_BACKEND_NVGPU_RECURRENCE_KEYGATES_H
#define ATTN_BACKEND_NVGPU_RECURRENCE_KEYGATES_H

#include "lib/Backend/NVGPU/Recurrence/ChunkMemory.h"

namespace attn::nvgpu {

/// Fills a factor's dots, for i ≥ j, and its tile with each row times the
/// decays up to its own.
void gateFactor(const ChunkMemory &memory, const Factor &factor, Expr thread);

/// Fills `addedKeys` with each key times the decays after its own.
void gateAddedKeys(const ChunkMemory &memory, Expr thread);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_RECURRENCE_KEYGATES_H
