// The threads that run a loop's workers when the caller brings no pool.
#ifndef ATTN_RUNTIME_THREADS_H
#define ATTN_RUNTIME_THREADS_H

#include "lib/Runtime/Call.h"

/// How many threads a call may use.
extern "C" int64_t attn_rt_threads(const attn::runtime::Call &call);

namespace attn::runtime {

/// Calls `worker` once on each of up to `threads` threads, this one included.
/// Those numbered from `needed` on have nothing to do.
void runTeam(attn_worker worker, void *closure, int32_t needed,
             int32_t threads);

} // namespace attn::runtime

#endif // ATTN_RUNTIME_THREADS_H
