#include "lib/Fusion/ExpandLayers.h"

#include "lib/Emit/GraphPass.h"
#include "lib/Sizes/Sizes.h"
#include "mlir/IR/Dominance.h"
#include "mlir/IR/Iterators.h"
#include "mlir/Transforms/CSE.h"

using namespace mlir;

namespace attn {
#define GEN_PASS_DEF_EXPANDLAYERSPASS
#include "attn/Passes.h.inc"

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

namespace {

struct ExpandLayersPass : impl::ExpandLayersPassBase<ExpandLayersPass> {
  void runOnOperation() override {
    Scope scope(getOperation());
    expandLayerOps(scope);
    resolveSizes(scope);
  }
};

} // namespace
} // namespace attn
