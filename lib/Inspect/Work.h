// The arithmetic and the bytes of the ops of one call.
#ifndef ATTN_INSPECT_WORK_H
#define ATTN_INSPECT_WORK_H

#include "lib/Inspect/Evaluator.h"

namespace attn {

/// An amount is NaN where it depends on a number that was not given.
class Amounts {
public:
  explicit Amounts(Evaluator numbers) : numbers(std::move(numbers)) {}

  double valueOf(mlir::Value size);
  double sizeOf(Extent extent);
  double elementsOf(mlir::Value shaped);
  double bytesOf(mlir::Value shaped);

  /// Each tensor that `op` reads or writes counts once, as it is stored.
  double countBytes(mlir::Operation *op);
  /// Those in memory behind each element of one of its matrices.
  double countBytesPerElement(mlir::Operation *op, unsigned matrix);
  /// Not for an attention, whose work depends on its tiles.
  double countFlop(mlir::Operation *op);

  Evaluator numbers;

private:
  llvm::MapVector<mlir::Value, double> countLoads(LoadRegions op,
                                                  unsigned matrix);
};

/// The tensors that a matrix's load region reads, once for each read.
llvm::SmallVector<mlir::Value> findSources(LoadRegions op, unsigned matrix);

std::string formatBytes(double bytes);
std::string formatWork(double flop, double bytes);

} // namespace attn

#endif // ATTN_INSPECT_WORK_H
