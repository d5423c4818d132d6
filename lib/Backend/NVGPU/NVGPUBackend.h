// The back end for NVIDIA GPUs.

#ifndef ATTN_BACKEND_NVGPU_NVGPUBACKEND_H
#define ATTN_BACKEND_NVGPU_NVGPUBACKEND_H

#include "lib/Target/Backend.h"

namespace attn::nvgpu {

/// `target` has a chip.
std::unique_ptr<Backend> createBackend(Target target);

} // namespace attn::nvgpu

#endif // ATTN_BACKEND_NVGPU_NVGPUBACKEND_H
