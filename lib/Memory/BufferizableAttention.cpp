#include "lib/Memory/BufferizableAttention.h"

#include "dialect/GradientOps.h"
#include "dialect/ProductOps.h"
#include "dialect/RecurrenceOps.h"
#include "lib/Emit/MoveToBuffers.h"
#include "mlir/Dialect/Bufferization/IR/DstBufferizableOpInterfaceImpl.h"

using namespace mlir;
using namespace mlir::bufferization;
using namespace attn;

namespace {

// An external model overrides by hiding.
// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method)
template <typename Op>
struct FusedOpModel
    : DstBufferizableOpInterfaceExternalModel<FusedOpModel<Op>, Op> {
  /// Every element of a destination is overwritten, unless that is a cache.
  bool bufferizesToMemoryRead(Operation *op, OpOperand &operand,
                              const AnalysisState &) const {
    if (!cast<Op>(op).isDpsInit(&operand))
      return true;
    auto product = dyn_cast<ProductOp>(op);
    return product &&
           product.isCache(operand.getOperandNumber() -
                           product.getOutputs().getBeginOperandIndex());
  }

  LogicalResult bufferize(Operation *op, RewriterBase &rewriter,
                          const BufferizationOptions &options,
                          BufferizationState &state) const {
    SmallVector<Value> operands(op->getOperands());
    for (Value &operand : operands) {
      if (!isa<TensorType>(operand.getType()))
        continue;
      FailureOr<Value> buffer = getBuffer(rewriter, operand, options, state);
      if (failed(buffer))
        return failure();
      operand = *buffer;
    }
    replaceOpWithBufferizedValues(
        rewriter, op, rebuildOnBuffers(rewriter, op, operands).getDpsInits());
    return success();
  }
};

struct PlaceholderModel
    : BufferizableOpInterface::ExternalModel<PlaceholderModel, PlaceholderOp> {
  bool isWritable(Operation *, Value, const AnalysisState &) const {
    return false;
  }

  LogicalResult bufferize(Operation *op, RewriterBase &rewriter,
                          const BufferizationOptions &,
                          BufferizationState &) const {
    replaceOpWithBufferizedValues(
        rewriter, op, attn::viewNothing(rewriter, cast<PlaceholderOp>(op)));
    return success();
  }
};
// NOLINTEND(bugprone-derived-method-shadowing-base-method)

} // namespace

void attn::registerBufferizableAttention(DialectRegistry &registry) {
  registry.addExtension(+[](MLIRContext *context, AttnDialect *) {
    AttentionOp::attachInterface<FusedOpModel<AttentionOp>>(*context);
    AttentionBackwardOp::attachInterface<FusedOpModel<AttentionBackwardOp>>(
        *context);
    PlaceholderOp::attachInterface<PlaceholderModel>(*context);
    ProductOp::attachInterface<FusedOpModel<ProductOp>>(*context);
    LinearAttentionOp::attachInterface<FusedOpModel<LinearAttentionOp>>(
        *context);
    ConvolveOp::attachInterface<FusedOpModel<ConvolveOp>>(*context);
  });
}
