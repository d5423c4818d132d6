// Expands the ops that LLVM lacks, or would turn into a call for each element.
#include "attn/Passes.h"
#include "lib/Emit/Elementary.h"
#include "lib/Emit/Float8.h"
#include "lib/Emit/Strided.h"
#include "lib/Target/Target.h"

#include "mlir/Dialect/Arith/Transforms/Passes.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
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

/// Upstream's expansion chooses a constant for NaN. LLVM makes that a choice
/// between vectors of bf16, and x86 then calls a function for each lane.
static LogicalResult roundToBf16(arith::TruncFOp op,
                                 PatternRewriter &rewriter) {
  auto type = dyn_cast<VectorType>(op.getIn().getType());
  if (!type || !type.getElementType().isF32() ||
      !getElementTypeOrSelf(op).isBF16() || op.getRoundingmode())
    return failure();
  attn::Builder b(op.getLoc(), rewriter);
  attn::Expr x(b, op.getIn());
  attn::Expr bits(
      b, arith::BitcastOp::create(b, type.clone(b.getI32Type()), x.value()));
  constexpr int64_t quietBit = 1 << 22;
  attn::Expr toEven = bits + 0x7fff + (bits >> 16 & 1);
  attn::Expr rounded = select(notEqual(x, x), bits | quietBit, toEven) >> 16;
  rewriter.replaceOpWithNewOp<arith::BitcastOp>(
      op, op.getType(), rounded.to(b.getI16Type()).value());
  return success();
}

/// Upstream's expansion assumes that a dimension is cut into at most one
/// dynamic size, and a batch times a length is two.
static void expandReshape(memref::ExpandShapeOp op) {
  attn::Builder b(op.getLoc(), op);
  attn::Strided source(b, op.getSrc());
  SmallVector<OpFoldResult> sizes = op.getMixedOutputShape();
  SmallVector<OpFoldResult> strides(sizes.size(), b.getIndexAttr(1));
  for (auto [group, step] :
       llvm::zip_equal(op.getReassociationIndices(), source.strides))
    for (int64_t i : llvm::reverse(group)) {
      strides[i] = step.value();
      step = step * attn::Expr(b, getValueOrCreateConstantIndexOp(
                                      b, op.getLoc(), sizes[i]));
    }
  auto view = memref::ReinterpretCastOp::create(
      b, source.base, source.offset.value(), sizes, strides);
  op.replaceAllUsesWith(
      memref::CastOp::create(b, op.getType(), view).getResult());
  op.erase();
}

namespace {

struct ExpandForLLVMPass
    : attn::impl::ExpandForLLVMPassBase<ExpandForLLVMPass> {
  void runOnOperation() override {
    FailureOr<attn::Target> target = attn::Target::of(getOperation());
    if (failed(target))
      return signalPassFailure();
    getOperation().walk(expandReshape);
    RewritePatternSet patterns(&getContext());
    memref::populateExpandStridedMetadataPatterns(patterns);
    arith::populateCeilFloorDivExpandOpsPatterns(patterns);
    math::populateExpansionPatterns(patterns, {"clampf"});
    // Upstream would subtract 1 from exp.
    attn::addElementaryFunctions(
        patterns, [](StringRef name) { return name == "expm1"; });
    attn::addFloat8Expansions(patterns);
    patterns.add(lowerClassTest<math::IsInfOp, llvm::fcInf>);
    patterns.add(lowerClassTest<math::IsNormalOp, llvm::fcNormal>);
    if (!target->has("avx512bf16") && !target->has("bf16")) {
      arith::populateExpandBFloat16Patterns(patterns);
      if (!target->gpu)
        patterns.add(roundToBf16, /*benefit=*/2);
    }
    (void)applyPatternsGreedily(getOperation(), std::move(patterns));
  }
};

} // namespace
