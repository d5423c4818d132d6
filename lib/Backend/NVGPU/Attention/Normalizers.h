// Chooses how a warp turns its scores into weights.

#ifndef ATTN_BACKEND_NVGPU_ATTENTION_NORMALIZERS_H
#define ATTN_BACKEND_NVGPU_ATTENTION_NORMALIZERS_H

#include "lib/Backend/Shared/Normalizer.h"

namespace attn::nvgpu {

/// For weights that stay in f32, in any tile.
std::unique_ptr<const Normalizer> chooseExactNormalizer(PartialOp op);

/// For a Fragment that goes to the tensor cores. It can also finish the state
/// that the exact one leaves.
std::unique_ptr<const Normalizer> chooseFragmentNormalizer(PartialOp op);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_ATTENTION_NORMALIZERS_H
