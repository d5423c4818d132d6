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
