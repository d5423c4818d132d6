// A forked child runs on threads, though OpenMP's are gone.
// RUN: %build
// RUN: timeout 60 %t/test | FileCheck %s --match-full-lines

#define _POSIX_C_SOURCE 200112L
#include "problem.h"

#include <sys/wait.h>
#include <unistd.h>

void GOMP_parallel(void (*body)(void *), void *data, unsigned threads,
                   unsigned flags);

static void idle(void *data) { (void)data; }

static void run(const char *where) {
  problem p = make_problem(MANY_ROWS, 2);
  attn_status status = solve(&(attn_context){.threads = 2}, &p);
  printf("%s: status %d, %s\n", where, status.code, judge(&p));
  fflush(stdout);
}

static void run_in_child(void) {
  if (fork() == 0) {
    run("child");
    _exit(0);
  }
  wait(NULL);
}

int main(void) {
  // The parent's own use of OpenMP is enough to leave a child without threads.
  // CHECK: child: status 0, right
  GOMP_parallel(idle, NULL, 2, 0);
  run_in_child();

  // CHECK-NEXT: parent: status 0, right
  // CHECK-NEXT: child: status 0, right
  // CHECK-NEXT: parent: status 0, right
  run("parent");
  run_in_child();
  run("parent");
  return 0;
}
