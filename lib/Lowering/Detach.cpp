// The last step of a lowering inside someone else's module, where no function
// becomes a kernel and no runtime of ours is linked.

#include "attn/Passes.h"
#include "dialect/AttnDialect.h"
#include "dialect/Expr.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"

namespace attn {
#define GEN_PASS_DEF_DETACHPASS
#include "attn/Passes.h.inc"

using namespace mlir;

/// The host decides later how its parallel loops run, so work is cut for a
/// machine of a common size. Results do not depend on it.
static constexpr int64_t kThreads = 16;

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
    getOperation()->removeAttr("attn.target");
  }
};

} // namespace
} // namespace attn
