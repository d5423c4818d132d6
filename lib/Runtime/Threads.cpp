// Teams of threads, and the loops that share one.
//
// What only a forked process runs is not optimised, as that would lengthen
// every compile.
#include "lib/Runtime/Threads.h"

#include "lib/Runtime/System.h"

using namespace attn::runtime;

namespace {

struct Job {
  attn_worker worker;
  void *closure;
  int32_t nextIndex;
};

/// Consecutive loops, for one team.
struct Series {
  const Call &call;
  LoopQueue::Loop *begin, *end;
  char *scratch;
};

} // namespace

/// Linux flags a process that has forked and not yet run another program.
[[clang::optnone]] static bool isFlaggedAsForked() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  int file = open("/proc/self/stat", kReadWithoutInheriting);
  if (file < 0)
    return false;
  char text[160] = {};
  read(file, text, sizeof(text) - 1);
  close(file);
  // The flags are the seventh field after the program's name.
  const char *field = strrchr(text, ')');
  for (int i = 0; i < 7 && field; ++i)
    field = strchr(field + 1, ' ');
  return field && strtoul(field, nullptr, 10) & kForkedWithoutExec;
}

/// A forked child has none of the threads that libgomp remembers, and would
/// wait for them for ever. Any code in the parent may have started them, even
/// before this kernel was loaded.
static bool isForked() {
  // The process that last asked, negated if it is a forked one.
  static int known = 0;
  int process = getpid();
  int answer = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (answer != process && answer != -process) {
    answer = answer != 0 || isFlaggedAsForked() ? -process : process;
    __atomic_store_n(&known, answer, __ATOMIC_RELAXED);
  }
  return answer < 0;
}

static void workInTeam(void *data) {
  const Job &job = *static_cast<Job *>(data);
  job.worker(job.closure, omp_get_thread_num());
}

static void *workAlone(void *data) {
  Job &job = *static_cast<Job *>(data);
  job.worker(job.closure,
             __atomic_fetch_add(&job.nextIndex, 1, __ATOMIC_RELAXED));
  return nullptr;
}

[[clang::optnone]] static void runOnNewThreads(Job &job, int32_t count) {
  auto *threads =
      static_cast<Thread *>(__builtin_alloca(count * sizeof(Thread)));
  int32_t started = 0;
  while (started + 1 < count &&
         pthread_create(&threads[started], nullptr, workAlone, &job) == 0)
    ++started;
  workAlone(&job);
  while (started > 0)
    pthread_join(threads[--started], nullptr);
}

void attn::runtime::runTeam(attn_worker worker, void *closure, int32_t needed,
                            int32_t threads) {
  Job job = {worker, closure, 0};
  if (isForked())
    runOnNewThreads(job, needed);
  else // The whole team, as libgomp ends the threads that a team leaves out.
    GOMP_parallel(workInTeam, &job, threads, 0);
}

/// OpenMP ends the process if it cannot start a thread, and threads far beyond
/// the CPUs gain nothing.
extern "C" int64_t attn_rt_threads(const Call &call) {
  constexpr int32_t kAlwaysGranted = 64;
  int32_t wanted =
      call.context.threads ? call.context.threads : omp_get_max_threads();
  if (0 < wanted && wanted <= kAlwaysGranted)
    return wanted;
  int32_t cpus = omp_get_num_procs();
  int32_t most = cpus > kAlwaysGranted ? cpus : kAlwaysGranted;
  return 0 < wanted && wanted < most ? wanted : most;
}

static void takeTasks(LoopQueue::Loop &loop, char *scratch) {
  // Copies, because every worker writes to the loop's cache line.
  Task task = loop.task;
  const void *captures = loop.captures;
  int64_t tasks = loop.tasks;
  for (int64_t index = 0; (index = __atomic_fetch_add(
                               &loop.nextTask, 1, __ATOMIC_RELAXED)) < tasks;)
    task(captures, index, scratch);
}

/// Every thread passes every barrier, also after a failure.
static void workThroughSeries(void *data) {
  const Series &series = *static_cast<Series *>(data);
  int32_t worker = omp_get_thread_num();
  for (LoopQueue::Loop *loop = series.begin; loop != series.end; ++loop) {
    // The first thread alone has the loops of one task.
    if (loop != series.begin && (loop[-1].tasks > 1 || loop->tasks > 1))
      GOMP_barrier();
    if (worker < loop->tasks &&
        __atomic_load_n(&series.call.status->code, __ATOMIC_RELAXED) == ATTN_OK)
      takeTasks(*loop, series.scratch + worker * loop->scratchBytes);
  }
}

static void runSeries(Call &call, LoopQueue::Loop *begin,
                      LoopQueue::Loop *end) {
  int64_t threads = attn_rt_threads(call);
  uint64_t mostBytes = 0;
  for (const LoopQueue::Loop *loop = begin; loop != end; ++loop) {
    int64_t workers = loop->tasks < threads ? loop->tasks : threads;
    uint64_t bytes = 0;
    if (__builtin_mul_overflow(loop->scratchBytes, workers, &bytes))
      bytes = UINT64_MAX;
    mostBytes = bytes > mostBytes ? bytes : mostBytes;
  }
  Series series = {call, begin, end,
                   static_cast<char *>(attn_rt_allocate(call, mostBytes))};
  if (!call.failed())
    GOMP_parallel(workThroughSeries, &series, threads, 0);
  attn_rt_release(call, series.scratch);
}

extern "C" void attn_rt_open_queue(Call &, LoopQueue &queue) {
  queue.loopCount = queue.bufferCount = 0;
}

extern "C" [[gnu::noinline]] void attn_rt_run_queue(Call &call,
                                                    LoopQueue &queue) {
  LoopQueue::Loop *loop = queue.loops, *end = loop + queue.loopCount;
  // The team is not kept waiting for last loops of one task.
  LoopQueue::Loop *shared = end;
  while (shared != loop && shared[-1].tasks == 1)
    --shared;
  if (shared - loop > 1 && !isForked()) {
    runSeries(call, loop, shared);
    loop = shared;
  }
  for (; loop != end; ++loop)
    attn_rt_parallel_for(call, loop->tasks, loop->task, loop->captures,
                         loop->scratchBytes);
  for (int32_t i = 0; i < queue.bufferCount; ++i)
    attn_rt_release(call, queue.buffers[i]);
  attn_rt_open_queue(call, queue);
}

/// Runs the loop after those in the queue, now or with attn_rt_run_queue. The
/// workers of a caller's pool must not wait for each other, so it gets each
/// loop at once.
extern "C" [[gnu::noinline]] void
attn_rt_queue_loop(Call &call, LoopQueue &queue, int64_t tasks, Task task,
                   const void *captures, uint64_t scratchBytes) {
  if (tasks <= 0)
    return;
  if (queue.loopCount == LoopQueue::kCapacity)
    attn_rt_run_queue(call, queue);
  if (queue.loopCount == 0 &&
      (tasks == 1 || call.context.parallel_for || attn_rt_threads(call) == 1))
    return attn_rt_parallel_for(call, tasks, task, captures, scratchBytes);
  queue.loops[queue.loopCount++] = {task, captures, tasks, scratchBytes, 0};
}

extern "C" [[gnu::noinline]] void
attn_rt_queue_release(Call &call, LoopQueue &queue, void *memory) {
  if (queue.bufferCount == LoopQueue::kCapacity)
    attn_rt_run_queue(call, queue);
  if (queue.loopCount == 0)
    return attn_rt_release(call, memory);
  queue.buffers[queue.bufferCount++] = memory;
}

/// Comes before an allocation, so that waiting keeps no more temporaries alive.
extern "C" void attn_rt_make_room(Call &call, LoopQueue &queue) {
  if (queue.bufferCount > 0)
    attn_rt_run_queue(call, queue);
}
