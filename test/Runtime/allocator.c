// The caller's allocator serves every temporary, and may refuse.
// RUN: %build
// RUN: %t/test | FileCheck %s --match-full-lines

#define _POSIX_C_SOURCE 200112L
#include "problem.h"

typedef struct heap {
  int refuses, served, live;
} heap;

static void *allocate(void *user, size_t bytes, size_t alignment) {
  heap *h = user;
  void *memory;
  if (h->refuses || posix_memalign(&memory, alignment, bytes))
    return NULL;
  ++h->served;
  ++h->live;
  return memory;
}

static void release(void *user, void *memory) {
  --((heap *)user)->live;
  free(memory);
}

static void *misalign(void *user, size_t bytes, size_t alignment) {
  return (char *)allocate(user, bytes + 16, alignment) + 16;
}

static void release_misaligned(void *user, void *memory) {
  release(user, (char *)memory - 16);
}

static void run(problem p, int refuses) {
  heap h = {refuses, 0, 0};
  attn_context context = {.allocate = allocate, .release = release, .user = &h};
  report(solve(&context, &p));
  printf("%s, %d served, %d live\n", judge(&p), h.served, h.live);
}

int main(void) {
  // CHECK: status 0:
  // CHECK-NEXT: right, 1 served, 0 live
  run(make_problem(100, 2), 0);
  // CHECK-NEXT: status 2: cannot allocate 1600 bytes of temporary memory
  // CHECK-NEXT: untouched, 0 served, 0 live
  run(make_problem(100, 2), 1);
  // CHECK-NEXT: status 0:
  // CHECK-NEXT: right, 0 served, 0 live
  run(make_problem(0, 2), 1);

  // CHECK-NEXT: status 1: the context must set both allocate and {{.*}}
  problem p = make_problem(1, 2);
  report(solve(&(attn_context){.allocate = allocate}, &p));

  // CHECK-NEXT: status 1: the context's allocate {{.*}} aligned to 64 bytes
  // CHECK-NEXT: untouched, 0 live
  heap h = {0, 0, 0};
  attn_context context = {
      .allocate = misalign, .release = release_misaligned, .user = &h};
  report(solve(&context, &p));
  printf("%s, %d live\n", judge(&p), h.live);
  return 0;
}
