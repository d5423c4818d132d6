#include "lib/Runtime/CpuFeatures.h"

#include "lib/Runtime/Call.h"
#include "lib/Runtime/System.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

using namespace attn::runtime;

#ifdef __x86_64__

using Word = unsigned;
static constexpr auto &kFeatures = kX86Features;

static void readFeatureWords(Word *words) {
  unsigned unused = 0;
  __get_cpuid(1, &unused, &unused, &words[Cpuid1Ecx], &unused);
  __get_cpuid_count(7, 0, &unused, &words[Cpuid7Ebx], &words[Cpuid7Ecx],
                    &words[Cpuid7Edx]);
  __get_cpuid_count(7, 1, &words[Cpuid7Subleaf1Eax], &unused, &unused,
                    &words[Cpuid7Subleaf1Edx]);
  __get_cpuid(0x80000001, &unused, &unused, &words[CpuidExtendedEcx], &unused);
  unsigned avx10 = 0;
  if (words[Cpuid7Subleaf1Edx] & bit_AVX10)
    __get_cpuid_count(0x24, 0, &unused, &avx10, &unused, &unused);
  words[Avx10Versions] = (avx10 & 0xff) >= 2 ? 0b110 : 0;
  if (words[Cpuid1Ecx] & bit_OSXSAVE)
    asm volatile("xgetbv" : "=a"(words[Xcr0]), "=d"(unused) : "c"(0));
}

#else

using Word = unsigned long;
static constexpr auto &kFeatures = kArmFeatures;

static void readFeatureWords(Word *words) {
  words[Hwcap] = getauxval(/*AT_HWCAP*/ 16);
  words[Hwcap2] = getauxval(/*AT_HWCAP2*/ 26);
}

#endif

[[gnu::cold, gnu::noinline]] static bool hasFeatures(Call &call,
                                                     uint64_t required) {
  Word words[FeatureWordCount] = {};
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

extern "C" void attn_rt_check_cpu(Call &call, uint64_t required) {
  // Asking takes microseconds in a virtual machine, so it is done once.
  static uint64_t confirmed = 0;
  if (__atomic_load_n(&confirmed, __ATOMIC_RELAXED) != required &&
      hasFeatures(call, required))
    __atomic_store_n(&confirmed, required, __ATOMIC_RELAXED);
}
