// The last step of a lowering inside someone else's module, where no function
// becomes a kernel and no runtime of ours is linked.

#include "attn/Passes.h"
#include "dialect/AttnDialect.h"
#include "lib/Codegen/Common/Expr.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"

namespace attn {
#define GEN_PASS_DEF_DETACHPASS
#include "attn/Passes.h.inc"

using namespace mlir;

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
    getOperation()->removeAttr("attn.target");
  }
};

} // namespace
} // namespace attn
