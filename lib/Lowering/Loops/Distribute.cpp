// Moves every access to a tensor's data into a task.
//
// Host code runs on after a failed check or allocation, and it may not be able
// to reach the data at all, so all that it may do is arithmetic on sizes.
#include "lib/Emit/CheckRegions.h"
#include "lib/Emit/GraphPass.h"
#include "lib/Lowering/Loops/LinalgTasks.h"
#include "lib/Lowering/Loops/SparseReductions.h"
#include "lib/Target/Backend.h"

#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace attn {
#define GEN_PASS_DEF_DISTRIBUTEPASS
#include "attn/Passes.h.inc"
} // namespace attn

using namespace mlir;

static scf::ForallOp getTaskLoop(Operation *op) {
  return op->getParentOfType<scf::ForallOp>();
}

/// Creates a loop of one task in front of `op`, and moves `op` into it.
static void moveIntoTask(Operation *op) {
  OpBuilder b(op);
  auto loop = scf::ForallOp::create(b, op->getLoc(),
                                    ArrayRef<OpFoldResult>(b.getIndexAttr(1)),
                                    ValueRange(), std::nullopt);
  op->moveBefore(loop.getTerminator());
}

/// Repeats `op`, and the host arithmetic that depends on it, in each task that
/// needs the result.
static LogicalResult sinkIntoTasks(Operation *op) {
  auto isOnHost = [](Operation *user) { return !getTaskLoop(user); };
  while (true) {
    auto user = llvm::find_if(op->getUsers(), isOnHost);
    if (user == op->user_end())
      break;
    if (!isMemoryEffectFree(*user) || user->getNumRegions() != 0 ||
        user->hasTrait<OpTrait::IsTerminator>())
      return emitError(user->getLoc(), "a size or a condition cannot depend on "
                                       "a tensor's data; pass it as a scalar");
    if (failed(sinkIntoTasks(*user)))
      return failure();
  }
  while (!op->use_empty()) {
    scf::ForallOp loop = getTaskLoop(*op->user_begin());
    Operation *copy = OpBuilder::atBlockBegin(loop.getBody()).clone(*op);
    op->replaceUsesWithIf(copy, [&](OpOperand &use) {
      return loop->isProperAncestor(use.getOwner());
    });
  }
  op->erase();
  return success();
}

/// Copies the element aside, as its buffer may change, and lets each task that
/// needs it read the copy.
static LogicalResult moveIntoTasks(memref::LoadOp load) {
  ImplicitLocOpBuilder b(load.getLoc(), load);
  Value slot = memref::AllocOp::create(b, MemRefType::get({}, load.getType()));
  b.setInsertionPointAfter(load);
  auto store = memref::StoreOp::create(b, load, slot);
  auto reload = memref::LoadOp::create(b, slot);
  load.getResult().replaceAllUsesExcept(reload, store);
  moveIntoTask(load);
  store->moveAfter(load);
  return sinkIntoTasks(reload);
}

static LogicalResult moveScalarAccessesIntoTasks(func::FuncOp function) {
  function.walk([](scf::ExecuteRegionOp op) {
    if (op->hasAttr(attn::kCheckAttr) && op.getOps<scf::ForallOp>().empty())
      moveIntoTask(op);
  });
  SmallVector<Operation *> accesses;
  function.walk([&](Operation *op) {
    if (isa<memref::LoadOp, memref::StoreOp>(op) && !getTaskLoop(op))
      accesses.push_back(op);
  });
  // Backwards, so that an access that uses a loaded value is already in a task.
  for (Operation *op : llvm::reverse(accesses)) {
    auto load = dyn_cast<memref::LoadOp>(op);
    if (!load)
      moveIntoTask(op);
    else if (failed(moveIntoTasks(load)))
      return failure();
  }
  return success();
}

/// A linalg op that is already in a task becomes plain loops.
static LogicalResult replaceWithLoops(linalg::LinalgOp op) {
  IRRewriter rewriter(op);
  if (failed(linalg::linalgOpToLoops(rewriter, op)))
    return emitError(op.getLoc()) << "cannot compile '" << op->getName() << "'";
  rewriter.eraseOp(op);
  return success();
}

static LogicalResult distribute(func::FuncOp function,
                                const attn::Backend &backend, bool vectorize) {
  for (linalg::LinalgOp op : attn::findHostOps(function))
    attn::distributeSparseReduction(op, backend.getTasks().areLight);
  if (failed(backend.distribute(function, vectorize)))
    return failure();
  WalkResult result = function.walk(
      [](linalg::LinalgOp op) { return WalkResult(replaceWithLoops(op)); });
  if (result.wasInterrupted())
    return failure();
  return moveScalarAccessesIntoTasks(function);
}

namespace {

struct DistributePass : attn::impl::DistributePassBase<DistributePass> {
  using Base::Base;

  void runOnOperation() override {
    std::unique_ptr<attn::Backend> backend = attn::Backend::of(getOperation());
    if (!backend)
      return signalPassFailure();
    WalkResult result = getOperation().walk([](linalg::LinalgOp op) {
      return op.hasPureBufferSemantics()
                 ? WalkResult::advance()
                 : op.emitError("only ops on buffers can be distributed");
    });
    if (result.wasInterrupted())
      return signalPassFailure();
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (failed(distribute(function, *backend, vectorize)))
        return signalPassFailure();
  }
};

} // namespace
