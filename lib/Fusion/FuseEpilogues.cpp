// Gives each attention the ops that finish its rows.

#include "lib/Emit/GraphPass.h"
#include "lib/Fusion/Epilogue.h"
#include "lib/Sizes/Views.h"

namespace attn {
#define GEN_PASS_DEF_FUSEEPILOGUESPASS
#include "attn/Passes.h.inc"

using namespace mlir;

static bool fuseEpilogue(AttentionOp op, const Scope &scope) {
  if (op.getNumResults() == 0 || !op.getEpilogue().empty())
    return false;
  auto computes = [&](const EpilogueStep &step) {
    // Someone else's ops after a softmax are left to their own pipeline.
    if (!scope.isStandalone() && !op.getUnnormalized())
      return isa<AttnDialect>(step.op->getDialect());
    return !isa<tensor::CollapseShapeOp, tensor::ExpandShapeOp, tensor::CastOp>(
        step.op);
  };
  View start(op.getResult(0), op.getOutputLayoutAttr());
  if (llvm::none_of(findEpilogue(start, EpilogueReach::Norms), computes))
    return false;

  Builder b(op.getLoc(), op);
  View destination(op.getOutputs()[0], op.getOutputLayoutAttr());
  Exprs sizes;
  for (int64_t i : llvm::seq(op.getRank()))
    sizes.push_back(sizeOf(b, destination[i]));
  EpilogueBuilder epilogue(b, start, sizes);
  epilogue.absorbReaders(EpilogueReach::Norms);
  Value output = epilogue.createOutput();
  // A copy takes over, since the readers of `op` still need its old type.
  auto copy = cast<AttentionOp>(b.clone(*op));
  copy.getOutputsMutable()[0].assign(output);
  copy.getResult(0).setType(output.getType());
  copy.setOutputLayoutAttr(epilogue.getLayout());
  op->getResults().drop_front().replaceAllUsesWith(
      copy->getResults().drop_front());
  epilogue.finish(copy.getEpilogue(), copy.getEpilogueCapturesMutable());
  return true;
}

namespace {

struct FuseEpiloguesPass : impl::FuseEpiloguesPassBase<FuseEpiloguesPass> {
  void runOnOperation() override {
    Scope scope(getOperation());
    SmallVector<AttentionOp> ops;
    getOperation().walk([&](AttentionOp op) { ops.push_back(op); });
    // The last of several attentions that are added up takes the sum.
    bool changed = false;
    for (AttentionOp op : llvm::reverse(ops))
      changed |= fuseEpilogue(op, scope);
    if (changed)
      resolveSizes(scope);
  }
};

} // namespace
} // namespace attn
