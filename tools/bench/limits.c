/* The two ceilings of a CPU: arithmetic from registers, and reading memory. */
#include <stddef.h>
#include <stdint.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

/* Enough independent chains to cover the latency of every port. */
#if defined(__AVX512F__) || defined(__aarch64__)
#define CHAINS 24
#else
#define CHAINS 12
#endif
#define STEPS 500000
#define STREAMS 4

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t Words __attribute__((vector_size(VECTOR_BYTES), aligned(1)));

static volatile float factor = 0.5f;
static volatile uint64_t sink;

static inline Floats multiplyAdd(Floats sum, Floats operand, int pairs) {
#ifdef __AVX512BF16__
  if (pairs)
    return _mm512_dpbf16_ps(sum, (__m512bh)operand, (__m512bh)operand);
#endif
  return sum * operand + operand;
}

__attribute__((always_inline)) static inline void runChains(int pairs) {
  Floats operand = (Floats){0} + factor, sums[CHAINS];
  for (int chain = 0; chain < CHAINS; ++chain)
    sums[chain] = operand + (float)chain;
  for (int step = 0; step < STEPS; ++step)
#pragma GCC unroll 24
    for (int chain = 0; chain < CHAINS; ++chain)
      sums[chain] = multiplyAdd(sums[chain], operand, pairs);
  for (int chain = 0; chain < CHAINS; ++chain)
    sink = (uint64_t)sums[chain][0];
}

/* Returns the operations done. `bf16` uses dot products, if there are any. */
double multiply(int threads, int bf16) {
#ifndef __AVX512BF16__
  bf16 = 0;
#endif
#pragma omp parallel num_threads(threads)
  bf16 ? runChains(1) : runChains(0);
  return (bf16 ? 4.0 : 2.0) * threads * STEPS * CHAINS * VECTOR_BYTES / 4;
}

/* Each thread reads several streams, which keeps more loads in flight. */
void scan(int threads, const Words *data, size_t bytes) {
  size_t length = bytes / sizeof(Words) / STREAMS;
#pragma omp parallel num_threads(threads)
  {
    Words sum = {0};
#pragma omp for schedule(static)
    for (size_t i = 0; i < length; ++i)
      for (int stream = 0; stream < STREAMS; ++stream)
        sum ^= data[stream * length + i];
    uint64_t total = 0;
    for (size_t lane = 0; lane < VECTOR_BYTES / 8; ++lane)
      total ^= sum[lane];
    sink = total;
  }
}
