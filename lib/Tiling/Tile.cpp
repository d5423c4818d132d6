// Chooses the schedules of each attention and hands it to the tiler.

#include "attn/Passes.h"
#include "lib/Emit/Scope.h"
#include "lib/Tiling/Buffers.h"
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

  LogicalResult tile(AttentionOp op, const Target &target) {
    if (op.getReduction() || op.getSegments() || !op.getWeight().empty() ||
        (!op.getUnnormalized() && !op.getEpilogue().empty()))
      return op.emitOpError("has a form that cannot be tiled yet");
    TilingOptions options = {.forGpu = target.gpu != nullptr};
    options.prefill = chooseSchedule(op, target, schedule, /*decode=*/false);
    if (!options.prefill)
      return failure();
    options.decode = chooseSchedule(op, target, schedule, /*decode=*/true);
    if (!options.decode)
      return failure();
    if (target.gpu)
      options.shares = chooseSharesSchedule(op, *target.gpu, options.prefill);
    tileAttention(cast<AttentionOp>(moveToBuffers(op)), options);
    return success();
  }

  void runOnOperation() override {
    FailureOr<Target> target = Target::of(getOperation());
    if (failed(target))
      return signalPassFailure();
    Scope scope(getOperation());
    SmallVector<AttentionOp> ops;
    getOperation().walk([&](AttentionOp op) { ops.push_back(op); });
    for (AttentionOp op : ops)
      if (failed(tile(op, *target)))
        return signalPassFailure();
    SmallVector<RetentionOp> retentions;
    getOperation().walk([&](RetentionOp op) { retentions.push_back(op); });
    for (RetentionOp op : retentions)
      if (failed(tileRetention(cast<RetentionOp>(moveToBuffers(op)), *target)))
        return signalPassFailure();
    tidy(scope);
  }
};

} // namespace
} // namespace attn
