// Fusion does not look through an attn.stop_gradient, so one on scores would
// keep them in memory. Here the ops above it are copied, and it moves to their
// inputs. Copies that fusion leaves alike become one again later.

#include "dialect/GradientOps.h"
#include "dialect/Pointwise.h"
#include "lib/Analysis/Reach.h"
#include "lib/Emit/GraphPass.h"
#include "lib/Fusion/CreateAttention.h"
#include "lib/Gradient/Adjoints.h"
#include "mlir/Analysis/TopologicalSortUtils.h"

namespace attn {
#define GEN_PASS_DEF_PLACESTOPSPASS
#include "attn/Passes.h.inc"

using namespace mlir;

/// Whether a stop may stay on `value`. What follows an attention is no score.
static bool takesStop(Value value) {
  Operation *op = value.getDefiningOp();
  if (!op || !isa<FloatType>(getElementTypeOrSelf(value)) ||
      isa<scf::ForOp, scf::IfOp, AttentionOp, StopGradientOp>(op))
    return true;
  return isa<MatmulOp>(op) &&
         llvm::any_of(findAbove(op->getOperand(0), isPointwise),
                      llvm::IsaPred<SoftmaxOp>);
}

static Value stop(Builder &b, Value value) {
  if (!isa<FloatType>(getElementTypeOrSelf(value)))
    return value;
  if (isa<TensorType>(value.getType()))
    return StopGradientOp::create(b, value);
  Value box = tensor::SplatOp::create(b, value, getCotangentType(value));
  return extract(b, stop(b, box), {});
}

static Value moveUp(StopGradientOp op) {
  Builder b(op.getLoc(), op);
  IRMapping copies;
  SetVector<Operation *> above;
  for (Value value : findNeeded(op.getInput(), takesStop))
    if (takesStop(value))
      copies.map(value, stop(b, value));
    else
      above.insert(value.getDefiningOp());
  for (Operation *original : topologicalSort(above))
    b.clone(*original, copies);
  return copies.lookup(op.getInput());
}

namespace {

struct PlaceStopsPass : impl::PlaceStopsPassBase<PlaceStopsPass> {
  using Base::Base;

  void runOnOperation() override {
    if (erase)
      getOperation()->removeAttr(kTrainedAttr);
    else
      getOperation()->setAttr(kTrainedAttr, UnitAttr::get(&getContext()));
    SmallVector<StopGradientOp> stops;
    getOperation().walk([&](StopGradientOp op) { stops.push_back(op); });
    for (StopGradientOp op : stops) {
      op.replaceAllUsesWith(erase ? Value(op.getInput()) : moveUp(op));
      op.erase();
    }
  }
};

} // namespace
} // namespace attn
