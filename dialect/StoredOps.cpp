#include "dialect/StoredOps.h"

#include "dialect/RecurrenceOps.h"
#include "mlir/IR/Verifier.h"

using namespace mlir;

namespace attn {

LogicalResult StoredRetentionOp::verify() {
  if (getOutputs().empty() || getOutputs().size() > 2 ||
      getResultTypes() != getOutputs().getTypes())
    return emitOpError("needs one or two outputs, and a result for each");
  return success();
}

static LogicalResult upgrade(StoredRetentionOp old) {
  if (failed(old.verifyInvariants()))
    return failure();
  OpBuilder b(old);
  ValueRange outputs = old.getOutputs();
  auto op = LinearAttentionOp::create(
      b, old.getLoc(),
      RecurrenceOperands{.query = old.getQuery(),
                         .key = old.getKey(),
                         .value = old.getValue(),
                         .state = old.getState(),
                         .offset = old.getOffset(),
                         .output = outputs[0],
                         .finalState =
                             outputs.size() > 1 ? outputs[1] : Value()});
  op.getCapturesMutable().assign(old.getCaptures());
  op.getEpilogueCapturesMutable().assign(old.getEpilogueCaptures());
  op.setKeyScale(old.getScale());
  op.setQueryLayoutAttr(old.getQueryLayoutAttr());
  op.setKeyLayoutAttr(old.getKeyLayoutAttr());
  op.setValueLayoutAttr(old.getValueLayoutAttr());
  op.setOutputLayoutAttr(old.getOutputLayoutAttr());
  op.getDecay().takeBody(old.getDecay());
  op.getEpilogue().takeBody(old.getEpilogue());
  old.replaceAllUsesWith(op.getResults());
  old.erase();
  return verify(op);
}

LogicalResult upgradeStoredOps(Operation *root) {
  return failure(
      root->walk([](StoredRetentionOp op) { return WalkResult(upgrade(op)); })
          .wasInterrupted());
}

} // namespace attn
