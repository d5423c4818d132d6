// The last step of a lowering inside someone else's module, where no function
// becomes a kernel and no runtime of ours is linked.

#include "lib/Lowering/Detach.h"
#include "attn/Passes.h"
#include "dialect/AttnDialect.h"
#include "dialect/Expr.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

namespace attn {
#define GEN_PASS_DEF_DETACHPASS
#include "attn/Passes.h.inc"

using namespace mlir;

/// The host decides later how its parallel loops run, so work is cut for a
/// machine of a common size. Results do not depend on it.
static constexpr int64_t kThreads = 16;

/// Upstream's deallocation refuses LLVM's prefetch, whose effects it does not
/// know. That of memref reaches any address from a byte on the stack.
static void usePrefetchOfMemRef(LLVM::Prefetch op) {
  auto pointer = op.getAddr().getDefiningOp<LLVM::IntToPtrOp>();
  auto function = op->getParentOfType<FunctionOpInterface>();
  if (!pointer || !function)
    return;
  Builder b = Builder::atBlockBegin(op.getLoc(), &function.front());
  Value byte = memref::AllocaOp::create(b, MemRefType::get(1, b.getI8Type()));
  Expr base(b, memref::ExtractAlignedPointerAsIndexOp::create(b, byte));
  b.setInsertionPoint(op);
  Expr offset = Expr(b, pointer.getArg()).toIndex() - base;
  memref::PrefetchOp::create(b, byte, offset.value(), op.getRw() != 0,
                             op.getHint(), /*isDataCache=*/true);
  op.erase();
  if (pointer.use_empty())
    pointer.erase();
}

namespace {

struct DetachPass : impl::DetachPassBase<DetachPass> {
  void runOnOperation() override {
    getOperation().walk([](RequireOp op) {
      Builder b(op.getLoc(), op);
      // An assertion's message is fixed, so it cannot quote the sizes.
      cf::AssertOp::create(b, op.getCondition(),
                           llvm::join(llvm::split(op.getMessage(), "{}"), "?"));
      op.erase();
    });
    getOperation().walk([](ThreadsOp op) {
      Builder b(op.getLoc(), op);
      op.replaceAllUsesWith(indexConstant(b, kThreads).value());
      op.erase();
    });
    getOperation().walk(usePrefetchOfMemRef);
    // Upstream's deallocation refuses calls of intrinsics too.
    getOperation().walk([](LLVM::CallIntrinsicOp op) {
      if (op->removeAttr(kOnlyForSpeedAttr))
        op.erase();
    });
    getOperation()->removeAttr("attn.target");
  }
};

} // namespace
} // namespace attn
