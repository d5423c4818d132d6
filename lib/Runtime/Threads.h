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

using Task = void (*)(const void *captures, int64_t index, void *scratch);

/// Loops that have been asked for and not yet run, so that they can share one
/// parallel region. It lives in the stack frame of the function that has them.
struct LoopQueue {
  static constexpr int32_t kCapacity = 16;

  struct Loop {
    Task task;
    const void *captures;
    int64_t tasks;
    uint64_t scratchBytes;
    int64_t nextTask;
  };

  int32_t loopCount, bufferCount;
  Loop loops[kCapacity];
  /// Temporaries to release once the loops have run.
  void *buffers[kCapacity];
};

// A queue falls back on these, which Cpu.cpp defines.
extern "C" {
void *attn_rt_allocate(Call &call, uint64_t bytes);
void attn_rt_release(Call &call, void *memory);
void attn_rt_parallel_for(Call &call, int64_t tasks, Task task,
                          const void *captures, uint64_t scratchBytes);
}

} // namespace attn::runtime

#endif // ATTN_RUNTIME_THREADS_H
