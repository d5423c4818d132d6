// Expands the ops that LLVM lacks, or would turn into a call for each element.
#include "attn/Passes.h"
#include "lib/Codegen/Common/Target.h"

#include "mlir/Dialect/Arith/Transforms/Passes.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"
#include "mlir/Dialect/MemRef/Transforms/Transforms.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace attn {
#define GEN_PASS_DEF_EXPANDFORLLVMPASS
#include "attn/Passes.h.inc"
} // namespace attn

using namespace mlir;

template <typename OpT, llvm::FPClassTest Classes>
static LogicalResult lowerClassTest(OpT op, PatternRewriter &rewriter) {
  rewriter.replaceOpWithNewOp<LLVM::IsFPClass>(op, op.getType(),
                                               op.getOperand(), Classes);
  return success();
}

namespace {

struct ExpandForLLVMPass
    : attn::impl::ExpandForLLVMPassBase<ExpandForLLVMPass> {
  void runOnOperation() override {
    FailureOr<attn::Target> target = attn::Target::of(getOperation());
    if (failed(target))
      return signalPassFailure();
    RewritePatternSet patterns(&getContext());
    memref::populateExpandStridedMetadataPatterns(patterns);
    arith::populateCeilFloorDivExpandOpsPatterns(patterns);
    math::populateExpansionPatterns(patterns, {"clampf"});
    patterns.add(lowerClassTest<math::IsInfOp, llvm::fcInf>);
    patterns.add(lowerClassTest<math::IsNormalOp, llvm::fcNormal>);
    if (!target->has("avx512bf16") && !target->has("bf16"))
      arith::populateExpandBFloat16Patterns(patterns);
    (void)applyPatternsGreedily(getOperation(), std::move(patterns));
  }
};

} // namespace
