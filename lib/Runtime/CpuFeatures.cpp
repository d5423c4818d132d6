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

namespace {
enum class Tiles : unsigned char { Unknown, None, Bf16, Bf16AndF16 };
} // namespace

[[gnu::cold, gnu::noinline]] static Tiles askForTiles() {
  constexpr long archPrctl = 158, requestPermission = 0x1023, tileData = 18;
  constexpr Word tileState = 0b11 << 17;
  Word words[FeatureWordCount] = {};
  readFeatureWords(words);
  auto hasAll = [&](FeatureWord word, Word bits) {
    return (words[word] & bits) == bits;
  };
  if (!hasAll(Cpuid7Edx, bit_AMXTILE | bit_AMXBF16) ||
      !hasAll(Xcr0, tileState) ||
      syscall(archPrctl, requestPermission, tileData) != 0)
    return Tiles::None;
  return hasAll(Cpuid7Subleaf1Eax, bit_AMXFP16) ? Tiles::Bf16AndF16
                                                : Tiles::Bf16;
}

/// Whether the CPU has AMX and Linux lets this process use it. The permission
/// holds for all threads, and passes to a fork.
extern "C" int32_t attn_rt_request_tiles(int32_t needsF16) {
  static Tiles answer = Tiles::Unknown;
  Tiles tiles = Tiles::Unknown;
  __atomic_load(&answer, &tiles, __ATOMIC_ACQUIRE);
  if (tiles == Tiles::Unknown) {
    tiles = askForTiles();
    __atomic_store(&answer, &tiles, __ATOMIC_RELEASE);
  }
  return tiles >= (needsF16 ? Tiles::Bf16AndF16 : Tiles::Bf16);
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
