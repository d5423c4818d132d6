// RUN: %build
// RUN: env OMP_NUM_THREADS=4 %t/test | FileCheck %s --match-full-lines

#include "problem.h"

#include <pthread.h>

static int count_threads(void) {
  FILE *file = fopen("/proc/self/status", "r");
  char line[256];
  int threads = 0;
  while (fgets(line, sizeof line, file))
    sscanf(line, "Threads: %d", &threads);
  fclose(file);
  return threads;
}

static void run(int64_t rows, attn_context context) {
  problem p = make_problem(rows, 2);
  attn_status status = solve(&context, &p);
  printf("status %d, %s, %d threads\n", status.code, judge(&p),
         count_threads());
}

/* A legal pool may run the workers one after another, in any order. */
static void run_backwards(void *user, int32_t count, attn_worker worker,
                          void *closure) {
  printf("%s has %d workers\n", (const char *)user, count);
  while (count--)
    worker(closure, count);
}

static void run_nothing(void *user, int32_t count, attn_worker worker,
                        void *closure) {
  (void)user, (void)count, (void)worker, (void)closure;
}

static void *call_repeatedly(void *factor) {
  for (int repeat = 0; repeat < 5; ++repeat) {
    problem p = make_problem(MANY_ROWS, *(float *)factor);
    if (solve(&(attn_context){.threads = 2}, &p).code || *judge(&p) != 'r')
      return "wrong";
  }
  return "right";
}

int main(void) {
  // Neither one task nor one thread starts OpenMP.
  // CHECK: status 0, right, 1 threads
  run(10, (attn_context){0});
  // CHECK-NEXT: status 0, right, 1 threads
  run(MANY_ROWS, (attn_context){.threads = 1});

  // CHECK-NEXT: pool has 3 workers
  // CHECK-NEXT: pool has 3 workers
  // CHECK-NEXT: status 0, right, 1 threads
  run(MANY_ROWS, (attn_context){.threads = 3,
                                .parallel_for = run_backwards,
                                .user = "pool"});

  // CHECK-NEXT: status 1, untouched, 1 threads
  run(MANY_ROWS, (attn_context){.threads = 3, .parallel_for = run_nothing});
  // CHECK-NEXT: status 1, untouched, 1 threads
  run(MANY_ROWS, (attn_context){.threads = -1});
  // CHECK-NEXT: status 0, right, 4 threads
  run(MANY_ROWS, (attn_context){0});

  // CHECK-NEXT: status 0, right, {{[0-9]+}} threads
  run(MANY_ROWS, (attn_context){.threads = INT32_MAX});

  // CHECK-COUNT-3: a concurrent call is right
  pthread_t callers[3];
  float factors[3] = {1, 2, 4};
  for (int i = 0; i < 3; ++i)
    pthread_create(&callers[i], NULL, call_repeatedly, &factors[i]);
  for (int i = 0; i < 3; ++i) {
    void *verdict;
    pthread_join(callers[i], &verdict);
    printf("a concurrent call is %s\n", (const char *)verdict);
  }
  return 0;
}
