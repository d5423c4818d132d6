// Puts each attention and recurrence on buffers, and hands it to its tiler.

#include "dialect/ProductOps.h"
#include "dialect/RecurrenceOps.h"
#include "dialect/Schedules.h"
#include "lib/Emit/GraphPass.h"
#include "lib/Emit/MoveToBuffers.h"
#include "lib/Emit/Scope.h"
#include "lib/Tiling/TileBackward.h"
#include "lib/Tiling/Tiler.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"

namespace attn {
#define GEN_PASS_DEF_TILEPASS
#include "attn/Passes.h.inc"

using namespace mlir;

/// Emitters repeat some values, and write others that turn out not to be
/// needed. Canonicalising would also inline a loop of one task into host code.
static void tidy(Scope &scope) {
  IRRewriter rewriter(scope.getModule().getContext());
  DominanceInfo dominance;
  scope.getModule().walk<WalkOrder::PreOrder>([&](Operation *op) {
    if (!scope.contains(op))
      return WalkResult::advance();
    eliminateCommonSubExpressions(rewriter, dominance, op);
    return WalkResult::skip();
  });
  scope.eraseUnused();
}

namespace {

struct TilePass : impl::TilePassBase<TilePass> {
  using Base::Base;

  void runOnOperation() override {
    std::unique_ptr<Backend> backend = Backend::of(getOperation());
    if (!backend)
      return signalPassFailure();
    Scope scope(getOperation());
    WalkResult result =
        getOperation().walk([&](DestinationStyleOpInterface op) -> WalkResult {
          if (isa<AttentionBackwardOp>(op))
            return tileBackward(cast<AttentionBackwardOp>(moveToBuffers(op)),
                                *backend, schedule);
          if (isa<AttentionOp>(op))
            return tileAttention(cast<AttentionOp>(moveToBuffers(op)), *backend,
                                 schedule);
          if (isa<LinearAttentionOp>(op))
            return tileRecurrence(cast<LinearAttentionOp>(moveToBuffers(op)),
                                  *backend);
          if (isa<ProductOp>(op) && setsFp8(schedule))
            op->setAttr(kFp8Attr, UnitAttr::get(&getContext()));
          return success();
        });
    if (result.wasInterrupted())
      return signalPassFailure();
    tidy(scope);
  }
};

} // namespace
} // namespace attn
