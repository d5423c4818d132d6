#include "lib/Emit/Tasks.h"

using namespace mlir;

namespace attn {

scf::ForallOp forEachTask(Expr count, function_ref<void(Expr)> body) {
  Builder &b = count.builder();
  auto loop = scf::ForallOp::create(b, getAsOpFoldResult(ValueRange{count}),
                                    ValueRange(), std::nullopt);
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(loop.getBody());
  body({b, loop.getInductionVar(0)});
  return loop;
}

Expr product(ArrayRef<Expr> factors) {
  Expr result = factors.front();
  for (Expr factor : factors.drop_front())
    result = result * factor;
  return result;
}

Exprs delinearize(Expr position, ArrayRef<Expr> counts) {
  Exprs coordinates(counts.size(), position);
  for (size_t i = counts.size(); i > 1; --i) {
    coordinates[i - 1] = coordinates[0] % counts[i - 1];
    coordinates[0] = coordinates[0] / counts[i - 1];
  }
  return coordinates;
}

} // namespace attn
