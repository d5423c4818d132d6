// The instruction set extensions that a kernel checks for before it uses them.
// The compiler passes a mask of positions in one of these tables. They hold all
// that LLVM may choose for ordinary code, and none that only an intrinsic asks
// for, such as AES, which a virtual machine may hide, or AMX, without which a
// kernel takes another path.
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
  CpuidExtendedEcx,
  /// Bit n says that AVX10 has at least version n.
  Avx10Versions,
  /// The registers that the operating system saves.
  Xcr0,
  Hwcap,
  Hwcap2,
  FeatureWordCount,
};

struct CpuFeature {
  /// LLVM's name.
  char name[16];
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
    {"sse3", Cpuid1Ecx, 0},
    {"pclmul", Cpuid1Ecx, 1},
    {"ssse3", Cpuid1Ecx, 9},
    {"sse4.1", Cpuid1Ecx, 19},
    {"movbe", Cpuid1Ecx, 22},
    {"popcnt", Cpuid1Ecx, 23},
    {"bmi", Cpuid7Ebx, 3},
    {"avx512ifma", Cpuid7Ebx, 21},
    {"avx512cd", Cpuid7Ebx, 28},
    {"gfni", Cpuid7Ecx, 8},
    {"vpclmulqdq", Cpuid7Ecx, 10},
    {"avx512vnni", Cpuid7Ecx, 11},
    {"avx512bitalg", Cpuid7Ecx, 12},
    {"avx512vpopcntdq", Cpuid7Ecx, 14},
    {"avxvnni", Cpuid7Subleaf1Eax, 4},
    {"avxifma", Cpuid7Subleaf1Eax, 23},
    {"avxvnniint8", Cpuid7Subleaf1Edx, 4},
    {"avxvnniint16", Cpuid7Subleaf1Edx, 10},
    {"avx10.2", Avx10Versions, 2},
    // All of APX has one bit, and LLVM's CPUs that have any of it have this.
    {"egpr", Cpuid7Subleaf1Edx, 21},
    {"egpr", Xcr0, 19},
    {"sahf", CpuidExtendedEcx, 0},
    {"lzcnt", CpuidExtendedEcx, 5},
    {"sse4a", CpuidExtendedEcx, 6},
    {"xop", CpuidExtendedEcx, 11},
    {"fma4", CpuidExtendedEcx, 16},
    {"tbm", CpuidExtendedEcx, 21},
};

constexpr CpuFeature kArmFeatures[] = {
    {"lse", Hwcap, 8},        {"fullfp16", Hwcap, 10},
    {"sve", Hwcap, 22},       {"sve2", Hwcap2, 1},
    {"bf16", Hwcap2, 14},     {"rdm", Hwcap, 12},
    {"complxnum", Hwcap, 14}, {"rcpc", Hwcap, 15},
    {"dotprod", Hwcap, 20},   {"fp16fml", Hwcap, 23},
    {"sha3", Hwcap, 17},      {"cmpbr", Hwcap, 33},
    {"fprcvt", Hwcap, 34},    {"sve2p2", Hwcap, 41},
    {"fptoint", Hwcap2, 8},   {"i8mm", Hwcap2, 13},
    {"cssc", Hwcap2, 34},     {"sve2p1", Hwcap2, 36},
    {"mops", Hwcap2, 43},     {"sve-b16b16", Hwcap2, 45},
    {"faminmax", Hwcap2, 50},
};

} // namespace attn::runtime

#endif // ATTN_RUNTIME_CPUFEATURES_H
