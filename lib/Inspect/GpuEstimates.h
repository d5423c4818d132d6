// What can be said of a GPU's kernels without running them.
#ifndef ATTN_INSPECT_GPUESTIMATES_H
#define ATTN_INSPECT_GPUESTIMATES_H

#include "lib/Inspect/Work.h"
#include "lib/Target/Target.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"

namespace attn {

using Lines = llvm::SmallVector<std::string>;

/// How evenly the tasks around `tile` fill the chip, and what their blocks
/// read. `tile` is an attn.partial or an attn.partial_backward, and `fused` the
/// op that it is a part of. Empty if that depends on data.
Lines estimateBalance(mlir::Operation *tile, mlir::Operation *fused,
                      const Chip &chip, Amounts &amounts);

/// The machine code of some kernels, as far as NVIDIA's tools are installed.
class KernelCode {
public:
  /// The launches are at Stage::Vector, and of one module. Fails if the kernels
  /// do not compile.
  static mlir::FailureOr<KernelCode>
  of(llvm::ArrayRef<mlir::gpu::LaunchFuncOp> launches, const Chip &chip);

  /// The launch's sizes, and then the estimates.
  Lines describe(mlir::gpu::LaunchFuncOp launch, Amounts &amounts) const;

  /// What is not counted, and why. Empty if everything is.
  std::string omission;

private:
  explicit KernelCode(const Chip &chip) : chip(&chip) {}

  const Chip *chip;
  /// What ptxas and nvdisasm have printed.
  std::string log, sass;
};

} // namespace attn

#endif // ATTN_INSPECT_GPUESTIMATES_H
