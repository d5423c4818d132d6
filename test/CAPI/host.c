// Neither a malformed graph nor one for another CPU ends the host program.
// REQUIRES: x86_64
// UNSUPPORTED: sanitizers
// RUN: %cc %s -o %t
// RUN: %t | FileCheck %s

#define _POSIX_C_SOURCE 200809L
#include <attn/Compiler.h>

#include <signal.h>
#include <stdio.h>
#include <string.h>

static attn_kernel *compile(const char *op, const char *option) {
  char graph[512];
  const char *options[] = {option, NULL};
  snprintf(graph, sizeof graph,
           "!x = tensor<4xf32>\n"
           "func.func @f(%%x: !x) -> !x {\n  %%y = %s\n  return %%y : !x\n}",
           op);
  return attn_kernel_compile(graph, strlen(graph), options);
}

static void refuse(const char *op) {
  attn_kernel *kernel = compile(op, NULL);
  puts(attn_kernel_error(kernel));
  attn_kernel_free(kernel);
}

static void on_fault(int signal) { printf("the host handles %d\n", signal); }

int main(void) {
  struct sigaction action = {.sa_handler = on_fault};
  sigaction(SIGSEGV, &action, NULL);

  // CHECK: <graph>:3:{{[0-9]+}}: error: {{.*}}expected integer value
  refuse("linalg.broadcast ins(%x : !x) outs(%x : !x) dimensions = [x]");
  // CHECK: <graph>:3:{{[0-9]+}}: error: {{.*}}expected integer value
  refuse("linalg.transpose ins(%x : !x) outs(%x : !x) permutation = [x]");
  // CHECK: <graph>:{{[23]}}:{{[0-9]+}}: error:
  refuse("linalg.generic {iterator_types = [1]}");
  // CHECK: the host handles 11
  raise(SIGSEGV);

  // No CPU has both AMD's XOP and Intel's APX.
  // CHECK: refused: the kernel uses {{.*}}, which this CPU lacks
  const char *cpus[] = {"mcpu=bdver2", "mcpu=diamondrapids"};
  for (int i = 0; i < 2; ++i) {
    float x[4] = {0}, y[4];
    attn_tensor in = {x, ATTN_F32, 1, {4}, {1}}, out = in;
    out.data = y;
    attn_kernel *kernel = compile("attn.softmax %x : !x", cpus[i]);
    attn_status status = attn_kernel_run(kernel, NULL, &in, 1, &out, 1);
    if (status.code == ATTN_UNSUPPORTED_DEVICE)
      printf("refused: %s\n", status.message);
    attn_kernel_free(kernel);
  }
  // CHECK: done
  puts("done");
  return 0;
}
