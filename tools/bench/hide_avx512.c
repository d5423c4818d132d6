/* Preloaded, this makes a process see a CPU without AVX-512 and AMX. Not every
   peer has a switch for that, but each of them asks CPUID. */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static long allowCpuid(int allowed) {
  return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed);
}

static void answerCpuid(int number, siginfo_t *info, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const unsigned char *code = (const unsigned char *)registers[REG_RIP];
  if (info->si_code != SI_KERNEL || code[0] != 0x0f || code[1] != 0xa2) {
    signal(number, SIG_DFL);
    return;
  }
  unsigned leaf = registers[REG_RAX], part = registers[REG_RCX], a, b, c, d;
  allowCpuid(1);
  __cpuid_count(leaf, part, a, b, c, d);
  allowCpuid(0);
  if (leaf == 7 && part == 0) {
    b &= ~(bit_AVX512F | bit_AVX512DQ | bit_AVX512IFMA | bit_AVX512CD |
           bit_AVX512BW | bit_AVX512VL);
    c &= ~(bit_AVX512VBMI | bit_AVX512VBMI2 | bit_AVX512VNNI |
           bit_AVX512BITALG | bit_AVX512VPOPCNTDQ);
    d &= ~(bit_AVX512FP16 | bit_AMX_BF16 | bit_AMX_TILE | bit_AMX_INT8);
  }
  if (leaf == 7 && part == 1)
    a &= ~bit_AVX512BF16;
  registers[REG_RAX] = a;
  registers[REG_RBX] = b;
  registers[REG_RCX] = c;
  registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void trapCpuid(void) {
  /* Compilers are told their target, and install handlers of their own. */
  unsetenv("LD_PRELOAD");
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx512f"))
    return;
  struct sigaction action = {.sa_sigaction = answerCpuid,
                             .sa_flags = SA_SIGINFO};
  if (sigaction(SIGSEGV, &action, NULL) || allowCpuid(0)) {
    perror("error: this machine cannot hide AVX-512");
    _exit(1);
  }
}
