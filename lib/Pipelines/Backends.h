// The one list of the back ends.

#ifndef ATTN_PIPELINES_BACKENDS_H
#define ATTN_PIPELINES_BACKENDS_H

#include "lib/Backend/CPU/CpuBackend.h"
#include "lib/Backend/NVGPU/NVGPUBackend.h"

namespace attn {

inline std::unique_ptr<Backend> createBackend(const Target &target) {
  return target.gpu ? nvgpu::createBackend(target) : cpu::createBackend(target);
}

} // namespace attn

#endif // ATTN_PIPELINES_BACKENDS_H
