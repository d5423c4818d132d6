// Rewrites what other compilers hand over in the ops that the later passes
// know: TOSA, assertions, and reshapes whose shape is a tensor. Text from our
// own earlier releases is brought up to date here too.

#include "attn/Passes.h"
#include "dialect/StoredOps.h"
#include "lib/Frontend/Raise/Patterns.h"
#include "mlir/Conversion/TosaToArith/TosaToArith.h"
#include "mlir/Conversion/TosaToLinalg/TosaToLinalg.h"
#include "mlir/Conversion/TosaToTensor/TosaToTensor.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Tosa/IR/TosaOps.h"
#include "mlir/Dialect/Tosa/Transforms/Passes.h"

namespace attn {
#define GEN_PASS_DEF_CONVERTFOREIGNPASS
#include "attn/Passes.h.inc"

using namespace mlir;

/// An assertion in a scalar region that reads a tensor guards the index. Those
/// are checked anyway, and in a way that lets the region fuse.
static void convertAssertion(cf::AssertOp op) {
  Builder b(op.getLoc(), op);
  if (!isa<linalg::LinalgOp, tensor::GenerateOp>(op->getParentOp()) ||
      op->getBlock()->getOps<tensor::ExtractOp>().empty())
    RequireOp::create(b, op.getArg(),
                      llvm::join(llvm::split(op.getMsg(), "{}"), "{ }"),
                      ValueRange());
  op.erase();
}

/// Goes through one dimension. attn-raise finds the direct way.
static void convertReshape(tensor::ReshapeOp op) {
  auto type = dyn_cast<RankedTensorType>(op.getType());
  auto source = dyn_cast<RankedTensorType>(op.getSource().getType());
  if (!type || !source || type.getRank() == 0 || source.getRank() == 0)
    return;
  Builder b(op.getLoc(), op);
  SmallVector<OpFoldResult> sizes;
  for (auto [i, size] : llvm::enumerate(type.getShape())) {
    if (ShapedType::isStatic(size)) {
      sizes.push_back(b.getIndexAttr(size));
      continue;
    }
    Value at = indexConstant(b, i);
    sizes.push_back(
        Expr(b, b.createOrFold<tensor::ExtractOp>(op.getShape(), at))
            .toIndex()
            .value());
  }
  Value flat = b.createOrFold<tensor::CollapseShapeOp>(
      op.getSource(), ReassociationIndices(loopsOf(op.getSource())));
  op.replaceAllUsesWith(
      expand(b, flat, ReassociationIndices(loopsOf(op)), sizes));
  op.erase();
}

/// TOSA's lowering copies an operand if a dynamic dimension is 1 at run time.
/// Here only a static 1 broadcasts, and sizes that differ are an error.
static void dropDynamicBroadcast(scf::IfOp op) {
  // attn-check-shapes leaves the ops of someone else's module alone.
  Builder b(op.getLoc(), op);
  for (auto stretched : op.thenBlock()->getOps<tensor::EmptyOp>())
    for (Value size : stretched.getDynamicSizes())
      if (size.getParentBlock() != op.thenBlock())
        RequireOp::create(
            b, (!Expr(b, op.getCondition())) | (Expr(b, size) <= 1),
            "a dynamic size is 1 where another operand's is {}; only a static "
            "1 broadcasts",
            size);
  op.replaceAllUsesWith(op.elseYield().getOperands());
  op.erase();
}

/// Once their operands prove the same, upstream folds these to a constant, even
/// of a dynamic size. In a map's body it folds the scalars.
static void protectFromFolding(Operation *op) {
  if (!isa<arith::CmpIOp, arith::XOrIOp>(op))
    return;
  auto type = dyn_cast<RankedTensorType>(op->getResult(0).getType());
  if (!type || type.hasStaticShape())
    return;
  PatternRewriter rewriter(op->getContext());
  rewriter.setInsertionPoint(op);
  generalize(op, rewriter);
}

namespace {

class ConvertForeignPass
    : public impl::ConvertForeignPassBase<ConvertForeignPass> {
public:
  void getDependentDialects(DialectRegistry &registry) const override {
    registry.insert<AttnDialect, linalg::LinalgDialect>();
    getTosaPipeline().getDependentDialects(registry);
  }

  void runOnOperation() override {
    if (failed(upgradeStoredOps(getOperation())))
      return signalPassFailure();
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (failed(convertTosa(function)))
        return signalPassFailure();
    getOperation().walk(convertAssertion);
    getOperation().walk(convertReshape);
    getOperation().walk(protectFromFolding);
  }

private:
  static OpPassManager getTosaPipeline() {
    OpPassManager pm(func::FuncOp::getOperationName());
    pm.addPass(tosa::createTosaToLinalgNamed());
    pm.addPass(tosa::createTosaToLinalg());
    pm.addPass(createTosaToArithPass());
    pm.addPass(createTosaToTensorPass());
    return pm;
  }

  LogicalResult convertTosa(func::FuncOp function) {
    auto isTosa = [](Operation &op) {
      return isa_and_present<tosa::TosaDialect>(op.getDialect());
    };
    if (llvm::none_of(function.getOps(), isTosa))
      return success();
    DenseSet<Operation *> own;
    function.walk([&](scf::IfOp op) { own.insert(op); });
    OpPassManager pm = getTosaPipeline();
    if (failed(runPipeline(pm, function)))
      return failure();
    function.walk([&](Operation *op) {
      if (isa<tosa::ConstShapeOp>(op) && op->use_empty())
        op->erase();
      else if (auto branch = dyn_cast<scf::IfOp>(op);
               branch && !own.contains(op) &&
               isa<TensorType>(op->getResultTypes().front()))
        dropDynamicBroadcast(branch);
    });
    return success();
  }
};

} // namespace
} // namespace attn
