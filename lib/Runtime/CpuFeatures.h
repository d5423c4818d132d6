// The instruction set extensions that a kernel checks for before it uses them.
// The compiler passes a mask of positions in one of these tables.
#ifndef ATTN_RUNTIME_CPUFEATURES_H
#define ATTN_RUNTIME_CPUFEATURES_H

namespace attn::runtime {

/// The words in which a system reports its features.
enum FeatureWord : unsigned char {
  Cpuid1Ecx,
  Cpuid7Ebx,
  Cpuid7Ecx,
  Cpuid7Edx,
  Cpuid7Subleaf1Eax,
  Cpuid7Subleaf1Edx,
  /// The registers that the operating system saves.
  Xcr0,
  Hwcap,
  Hwcap2,
  FeatureWordCount,
};

struct CpuFeature {
  /// LLVM's name.
  char name[14];
  FeatureWord word;
  unsigned char bit;
};

constexpr CpuFeature kX86Features[] = {
    {"sse4.2", Cpuid1Ecx, 20},
    {"avx", Cpuid1Ecx, 28},
    {"avx", Xcr0, 2},
    {"avx2", Cpuid7Ebx, 5},
    {"fma", Cpuid1Ecx, 12},
    {"f16c", Cpuid1Ecx, 29},
    {"bmi2", Cpuid7Ebx, 8},
    {"avx512f", Cpuid7Ebx, 16},
    {"avx512f", Xcr0, 7},
    {"avx512dq", Cpuid7Ebx, 17},
    {"avx512bw", Cpuid7Ebx, 30},
    {"avx512vl", Cpuid7Ebx, 31},
    {"avx512vbmi", Cpuid7Ecx, 1},
    {"avx512vbmi2", Cpuid7Ecx, 6},
    {"avx512bf16", Cpuid7Subleaf1Eax, 5},
    {"avx512fp16", Cpuid7Edx, 23},
    {"avxneconvert", Cpuid7Subleaf1Edx, 5},
};

constexpr CpuFeature kArmFeatures[] = {
    {"lse", Hwcap, 8},   {"fullfp16", Hwcap, 10}, {"sve", Hwcap, 22},
    {"sve2", Hwcap2, 1}, {"bf16", Hwcap2, 14},
};

} // namespace attn::runtime

#endif // ATTN_RUNTIME_CPUFEATURES_H
