#include "lib/Runtime/CpuFeatures.h"

#include "lib/Runtime/Call.h"
#include "lib/Runtime/System.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

using namespace attn::runtime;

#ifdef __x86_64__

static constexpr auto &kFeatures = kX86Features;

static void readFeatureWords(unsigned *words) {
  unsigned unused = 0;
  __get_cpuid(1, &unused, &unused, &words[Cpuid1Ecx], &unused);
  __get_cpuid_count(7, 0, &unused, &words[Cpuid7Ebx], &words[Cpuid7Ecx],
                    &words[Cpuid7Edx]);
  __get_cpuid_count(7, 1, &words[Cpuid7Subleaf1Eax], &unused, &unused,
                    &words[Cpuid7Subleaf1Edx]);
  if (words[Cpuid1Ecx] & bit_OSXSAVE)
    asm volatile("xgetbv" : "=a"(words[Xcr0]), "=d"(unused) : "c"(0));
}

#else

static constexpr auto &kFeatures = kArmFeatures;

static void readFeatureWords(unsigned *words) {
  words[Hwcap] = getauxval(/*AT_HWCAP*/ 16);
  words[Hwcap2] = getauxval(/*AT_HWCAP2*/ 26);
}

#endif

[[gnu::cold, gnu::noinline]] static bool hasFeatures(Call &call,
                                                     uint32_t required) {
  unsigned words[FeatureWordCount] = {};
  readFeatureWords(words);
  for (const CpuFeature &feature : kFeatures) {
    if (required & 1 && !(words[feature.word] >> feature.bit & 1)) {
      fail(call, ATTN_UNSUPPORTED_DEVICE,
           "the kernel uses %s, which this CPU lacks; compile it with another "
           "--mcpu",
           feature.name);
      return false;
    }
    required >>= 1;
  }
  return true;
}

extern "C" void attn_rt_check_cpu(Call &call, uint32_t required) {
  // Asking takes microseconds in a virtual machine, so it is done once.
  static uint32_t confirmed = 0;
  if (__atomic_load_n(&confirmed, __ATOMIC_RELAXED) != required &&
      hasFeatures(call, required))
    __atomic_store_n(&confirmed, required, __ATOMIC_RELAXED);
}
