// Chooses the schedules of each attention and hands it to the tiler.

#include "attn/Passes.h"
#include "lib/Emit/MoveToBuffers.h"
#include "lib/Emit/Scope.h"
#include "lib/Tiling/ChooseSchedule.h"
#include "lib/Tiling/TileRetention.h"
#include "lib/Tiling/Tiler.h"
#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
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

  LogicalResult tile(AttentionOp op, const Backend &backend) {
    TilingOptions options;
    options.prefill = chooseSchedule(op, backend, schedule, /*decode=*/false);
    if (!options.prefill)
      return failure();
    options.decode = chooseSchedule(op, backend, schedule, /*decode=*/true);
    if (!options.decode)
      return failure();
    if (backend.getTasks().outnumberQueryTiles)
      options.shares = chooseSharesSchedule(op, backend, options.prefill);
    tileAttention(cast<AttentionOp>(moveToBuffers(op)), backend, options);
    return success();
  }

  void runOnOperation() override {
    std::unique_ptr<Backend> backend = Backend::of(getOperation());
    if (!backend)
      return signalPassFailure();
    Scope scope(getOperation());
    SmallVector<AttentionOp> ops;
    getOperation().walk([&](AttentionOp op) { ops.push_back(op); });
    for (AttentionOp op : ops)
      if (failed(tile(op, *backend)))
        return signalPassFailure();
    SmallVector<RetentionOp> retentions;
    getOperation().walk([&](RetentionOp op) { retentions.push_back(op); });
    for (RetentionOp op : retentions)
      if (failed(tileRetention(cast<RetentionOp>(moveToBuffers(op)), *backend)))
        return signalPassFailure();
    tidy(scope);
  }
};

} // namespace
} // namespace attn
