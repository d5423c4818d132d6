#include "lib/Fusion/ExpandLayers.h"

#include "lib/Sizes/Sizes.h"
#include "mlir/IR/Dominance.h"
#include "mlir/IR/Iterators.h"
#include "mlir/Transforms/CSE.h"

using namespace mlir;

namespace attn {

void expandLayerOps(Scope &scope) {
  Operation *root = scope.getModule();
  bool hasTables = false;
  // Users first, so that each op still sees what produces its operands.
  root->walk<WalkOrder::PostOrder, ReverseIterator>([&](Decomposable op) {
    if (!op.isShorthand())
      return;
    hasTables |= isa<RopeOp>(op);
    Builder b(op.getLoc(), op->getNextNode());
    op->replaceAllUsesWith(op.decompose(b));
    op->erase();
  });
  if (!hasTables || !scope.isStandalone())
    return;
  // Q and K, and all the layers of a model, come to share one table.
  resolveSizes(scope);
  IRRewriter rewriter(root->getContext());
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, root);
}

} // namespace attn
