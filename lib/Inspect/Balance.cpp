#include "lib/Inspect/Balance.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;

namespace attn {

/// Counting more would take longer than a person waits.
static constexpr int64_t kMaxTasks = 1 << 13;

std::optional<Balance> Balance::get(PartialOp op, unsigned multiprocessors,
                                    Evaluator &numbers) {
  auto loop = op->getParentOfType<scf::ForallOp>();
  Evaluator::Number tasks = numbers.valueOf(loop.getMixedUpperBound().front());
  if (!tasks || *tasks > kMaxTasks)
    return std::nullopt;

  Balance balance{.tasks = *tasks};
  SmallVector<int64_t> loads(multiprocessors);
  for (int64_t task : llvm::seq(*tasks)) {
    numbers.bind(loop.getInductionVar(0), task);
    Evaluator::Number steps = numbers.valueOf(op.getSteps());
    if (!steps)
      return std::nullopt;
    *llvm::min_element(loads) += *steps;
    balance.keyTiles += *steps;
  }
  if (balance.keyTiles == 0)
    return std::nullopt;
  balance.busy = multiprocessors - llvm::count(loads, 0);
  balance.evenness = static_cast<double>(balance.keyTiles) / multiprocessors /
                     static_cast<double>(*llvm::max_element(loads));
  return balance;
}

} // namespace attn
