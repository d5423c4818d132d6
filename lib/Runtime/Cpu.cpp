// Memory and threads for CPU kernels.
#include "lib/Runtime/Call.h"
#include "lib/Runtime/System.h"
#include "lib/Runtime/Threads.h"

using namespace attn::runtime;

/// glibc's aligned_alloc cannot fit a block where one of its size was, so call
/// after call would fault on fresh pages. This pads a block from malloc, and
/// keeps its address in front of the part that is handed out.
static void *allocateOwn(uint64_t bytes) {
  auto *block = static_cast<char *>(malloc(bytes + kAlignment));
  if (!block)
    return nullptr;
  char *memory = __builtin_align_up(block + sizeof(void *), kAlignment);
  reinterpret_cast<void **>(memory)[-1] = block;
  // A very large block always comes fresh from the system, and its faults on
  // small pages would cost a fifth of a layer's time.
  constexpr uint64_t hugePage = 2 << 20;
  if (bytes >= 8 * hugePage) {
    char *first = __builtin_align_up(memory, hugePage);
    madvise(first, __builtin_align_down(memory + bytes, hugePage) - first,
            kUseHugePages);
  }
  return memory;
}

static void *allocateAligned(const attn_context &context, uint64_t bytes) {
  if (bytes > INT64_MAX)
    return nullptr;
  bytes = __builtin_align_up(bytes, kAlignment);
  return context.allocate ? context.allocate(context.user, bytes, kAlignment)
                          : allocateOwn(bytes);
}

/// Returns null for no bytes, and after an earlier failure.
extern "C" [[gnu::noinline]] void *attn_rt_allocate(Call &call,
                                                    uint64_t bytes) {
  if (call.failed() || bytes == 0)
    return nullptr;
  void *memory = allocateAligned(call.context, bytes);
  if (!memory)
    fail(call, ATTN_OUT_OF_MEMORY,
         "cannot allocate %lu bytes of temporary memory", bytes);
  else if (!__builtin_is_aligned(memory, kAlignment))
    fail(
        call, ATTN_INVALID_ARGUMENT,
        "the context's allocate returned %p, which is not aligned to %lu bytes",
        memory, kAlignment);
  return memory;
}

extern "C" [[gnu::noinline]] void attn_rt_release(Call &call, void *memory) {
  if (!memory)
    return;
  if (call.context.release)
    call.context.release(call.context.user, memory);
  else
    free(static_cast<void **>(memory)[-1]);
}

namespace {

using Task = void (*)(const void *captures, int64_t index, void *scratch);

/// One parallel loop, shared by its workers.
struct Loop {
  Task task;
  const void *captures;
  int64_t tasks;
  int32_t workers;
  char *scratch;
  uint64_t scratchBytes;
  /// On a line of its own, because every worker writes it.
  alignas(kAlignment) int64_t nextTask = 0;
};

} // namespace

/// Takes tasks in order until none is left, so one worker alone is enough to
/// finish the loop, and long tasks that come first balance well.
static void work(void *closure, int32_t worker) {
  Loop &loop = *static_cast<Loop *>(closure);
  if (worker < 0 || worker >= loop.workers)
    return;
  char *scratch = loop.scratch + worker * loop.scratchBytes;
  while (true) {
    int64_t index = __atomic_fetch_add(&loop.nextTask, 1, __ATOMIC_RELAXED);
    if (index >= loop.tasks)
      return;
    loop.task(loop.captures, index, scratch);
  }
}

/// Runs `task` for each index below `tasks`. Each worker has `scratchBytes`, a
/// multiple of the alignment, to itself.
extern "C" [[gnu::noinline]] void attn_rt_parallel_for(Call &call,
                                                       int64_t tasks, Task task,
                                                       const void *captures,
                                                       uint64_t scratchBytes) {
  if (call.failed() || tasks <= 0)
    return;
  const attn_context &context = call.context;
  auto threads = static_cast<int32_t>(attn_rt_threads(call));
  int32_t workers = tasks < threads ? static_cast<int32_t>(tasks) : threads;

  uint64_t allBytes = 0;
  if (__builtin_mul_overflow(scratchBytes, workers, &allBytes))
    allBytes = UINT64_MAX;
  auto *scratch = static_cast<char *>(attn_rt_allocate(call, allBytes));
  if (call.failed())
    return attn_rt_release(call, scratch);

  Loop loop{task, captures, tasks, workers, scratch, scratchBytes};
  if (workers == 1)
    work(&loop, 0);
  else if (context.parallel_for)
    context.parallel_for(context.user, workers, work, &loop);
  else
    runTeam(work, &loop, workers, threads);
  if (__atomic_load_n(&loop.nextTask, __ATOMIC_RELAXED) < tasks)
    fail(call, ATTN_INVALID_ARGUMENT,
         "the context's parallel_for returned before it had run its %d workers",
         workers);
  attn_rt_release(call, scratch);
}
