// The machine that code is generated for.

#ifndef ATTN_TARGET_TARGET_H
#define ATTN_TARGET_TARGET_H

#include "dialect/AttnDialect.h"
#include "llvm/Support/Error.h"

namespace attn {

/// Registers LLVM's back ends, once, whichever threads ask.
void initializeTargets();

/// An NVIDIA chip that we generate code for.
struct Chip {
  llvm::StringLiteral name;
  /// Compute capability, as 10 · major + minor.
  unsigned capability;
  /// The lowest PTX version that has the chip and our instructions, times 10.
  unsigned ptxVersion;
  /// The most shared memory that one block may ask for.
  unsigned sharedBytes;
  /// Those of a typical card, for estimates. Kernels ask the driver.
  unsigned multiprocessors;
  bool hasWgmma = false;
};

struct Target {
  /// The CPU, in LLVM's terms. For a GPU target, that of the launcher.
  std::string triple, cpu, features;
  /// Null for a CPU target.
  const Chip *gpu = nullptr;

  /// Resolves the flags of the same names. With neither `mcpu` nor `mtriple`,
  /// CPU kernels are for this machine.
  static llvm::Expected<Target>
  get(llvm::StringRef target, llvm::StringRef mcpu, llvm::StringRef mtriple);

  /// The target recorded on the module around `op`, or else this machine.
  /// Reports an unknown one.
  static mlir::FailureOr<Target> of(mlir::Operation *op);

  /// That of the chip that does the work.
  llvm::StringRef name() const {
    return gpu ? llvm::StringRef(gpu->name) : cpu;
  }

  /// Whether the CPU has an LLVM feature, such as "avx512f".
  bool has(llvm::StringRef feature) const;
};

} // namespace attn

#endif // ATTN_TARGET_TARGET_H
