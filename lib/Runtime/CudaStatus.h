// What CudaStatus.cpp needs of the rest of the runtime.
#ifndef ATTN_RUNTIME_CUDASTATUS_H
#define ATTN_RUNTIME_CUDASTATUS_H

#include "Call.h"
#include "DeviceFailure.h"

namespace attn::runtime {

extern "C" void attn_rt_reject(Call &call, const char *format, ...);
extern "C" void *attn_rt_device_constant(Call &call, const void *host,
                                         uint64_t bytes);

/// Whether the call's stream is being captured in a CUDA graph.
bool isCapturing(Call &call);

/// Waits for the call's stream, copies `word` to `found`, and clears it.
bool takeFailure(Call &call, DeviceFailure *word, DeviceFailure &found);

} // namespace attn::runtime

#endif // ATTN_RUNTIME_CUDASTATUS_H
