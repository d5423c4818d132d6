// The back end for x86-64 and AArch64.

#ifndef ATTN_BACKEND_CPU_CPUBACKEND_H
#define ATTN_BACKEND_CPU_CPUBACKEND_H

#include "lib/Target/Backend.h"

namespace attn::cpu {

std::unique_ptr<Backend> createBackend(Target target);

} // namespace attn::cpu

#endif // ATTN_BACKEND_CPU_CPUBACKEND_H
