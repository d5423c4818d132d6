/* Calls a compiled attention kernel from C, and checks it against the formula.
 *
 *   attn-compile examples/causal.mlir -o causal.o
 *   cc -I. examples/c/attend.c causal.o -lgomp -lm -o attend && ./attend
 */
#include "causal.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { HEADS = 4, TOKENS = 100, WIDTH = 64 };

/* Tokens come before heads here, as they do after a projection. */
typedef float Activations[TOKENS][HEADS][WIDTH];
static Activations q, k, v;

/* The kernel wants [batch, heads, tokens, width]: strides say so, with no copy.
 */
static attn_tensor describe(Activations data) {
  return (attn_tensor){.data = data,
                       .dtype = ATTN_F32,
                       .rank = 4,
                       .sizes = {1, HEADS, TOKENS, WIDTH},
                       .strides = {0, WIDTH, HEADS * WIDTH, 1}};
}

static void randomize(Activations data) {
  for (int token = 0; token < TOKENS; ++token)
    for (int head = 0; head < HEADS; ++head)
      for (int i = 0; i < WIDTH; ++i)
        data[token][head][i] = 4 * ((float)rand() / (float)RAND_MAX) - 2;
}

static void check(attn_status status) {
  if (status.code != ATTN_OK) {
    fprintf(stderr, "attention failed: %s\n", status.message);
    exit(1);
  }
}

/* Counts the elements of one output row that differ from the formula's. */
static int count_errors(const float *row, int head, int query) {
  double sum = 0, weighted[WIDTH] = {0};
  for (int key = 0; key <= query; ++key) {
    double dot = 0;
    for (int i = 0; i < WIDTH; ++i)
      dot += q[query][head][i] * k[key][head][i];
    double weight = exp(dot / sqrt(WIDTH));
    sum += weight;
    for (int i = 0; i < WIDTH; ++i)
      weighted[i] += weight * v[key][head][i];
  }
  int errors = 0;
  for (int i = 0; i < WIDTH; ++i)
    errors += !(fabs(row[i] - weighted[i] / sum) < 1e-5);
  return errors;
}

int main(void) {
  randomize(q);
  randomize(k);
  randomize(v);
  attn_tensor query = describe(q), key = describe(k), value = describe(v);

  /* Ask for the output's shape, allocate it, and run with the default context.
   */
  attn_tensor out = {0};
  check(causal_shapes(&query, &key, &value, &out));
  float *result = malloc(out.sizes[0] * out.strides[0] * sizeof(float));
  out.data = result;
  check(causal(NULL, &query, &key, &value, &out));

  int errors = 0;
  for (int head = 0; head < HEADS; ++head)
    for (int token = 0; token < TOKENS; ++token)
      errors += count_errors(
          result + head * out.strides[1] + token * out.strides[2], head, token);
  printf("%d of %d values differ from the formula\n", errors,
         HEADS * TOKENS * WIDTH);
  free(result);
  return errors != 0;
}
