/* Compiles a graph at run time, prints its signature, and runs it.
 *
 *   cc examples/c/compile.c -Iinclude -Lbuild/lib -lattn -o compile
 *   LD_LIBRARY_PATH=build/lib ./compile examples/causal.mlir
 */
#include <attn/Compiler.h>

#include <stdio.h>

enum { TOKENS = 4, WIDTH = 64 };

static attn_tensor one_head(float (*rows)[WIDTH]) {
  attn_tensor tensor = {
      rows, ATTN_F32, 4, {1, 1, TOKENS, WIDTH}, {0, 0, WIDTH, 1}};
  return tensor;
}

static int run(const attn_kernel *kernel) {
  if (attn_kernel_error(kernel)) {
    fprintf(stderr, "%s\n", attn_kernel_error(kernel));
    return 1;
  }
  fputs(attn_kernel_diagnostics(kernel), stdout);
  const attn_signature *signature = attn_kernel_signature(kernel);
  for (size_t i = 0; i < signature->input_count; ++i)
    printf("%s: %s\n", signature->inputs[i].name, signature->inputs[i].type);

  /* With equal scores, each token gets the mean of the values that it sees. */
  static float zeros[TOKENS][WIDTH], v[TOKENS][WIDTH], out[TOKENS][WIDTH];
  for (int token = 0; token < TOKENS; ++token)
    v[token][0] = (float)token;
  attn_tensor inputs[] = {one_head(zeros), one_head(zeros), one_head(v)};
  attn_tensor output = one_head(out);
  attn_status status = attn_kernel_run(kernel, NULL, inputs, 3, &output, 1);
  if (status.code != ATTN_OK) {
    fprintf(stderr, "%s\n", status.message);
    return 1;
  }
  printf("%g %g %g %g\n", out[0][0], out[1][0], out[2][0], out[3][0]);
  return 0;
}

int main(int argc, char **argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s GRAPH\n", argv[0]);
    return 2;
  }
  const char *options[] = {"require-fusion", "remarks", NULL};
  attn_kernel *kernel = attn_kernel_compile_file(argv[1], options);
  int result = run(kernel);
  attn_kernel_free(kernel);
  return result;
}
