// Upstream lowers a kernel's math to calls into libdevice, which is part of the
// CUDA Toolkit. PTX should need no toolkit, so those functions are expanded.

#include "attn/Passes.h"
#include "lib/Backend/NVGPU/Float8.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Wgmma.h"
#include "lib/Emit/Elementary.h"
#include "lib/Emit/Float8.h"
#include "lib/Emit/Intrinsic.h"
#include "lib/Target/Target.h"
#include "mlir/Dialect/Arith/Transforms/Passes.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"
#include "mlir/Dialect/MemRef/Transforms/Transforms.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

#include <numbers>

using namespace mlir;

namespace attn {
#define GEN_PASS_DEF_EXPANDNVGPUPASS
#include "attn/Passes.h.inc"

namespace {

Expr callIntrinsic(StringRef name, ArrayRef<Expr> operands) {
  return attn::callIntrinsic(name, operands.front().type(), operands);
}

/// Replaces a unary op by what `expand` returns, unless that is null.
template <typename Op, Expr (*expand)(Op, Expr)>
LogicalResult replaceUnary(Op op, PatternRewriter &rewriter) {
  Builder b(op.getLoc(), rewriter);
  Value result = expand(op, {b, op.getOperand()});
  if (!result)
    return rewriter.notifyMatchFailure(op, "this type has no such expansion");
  rewriter.replaceOp(op, result);
  return success();
}

/// Softmax weights, and functions of 16-bit scores, may lose what is tiny.
bool mayApproximate(arith::FastMathFlags flags) {
  return bitEnumContainsAll(flags, arith::FastMathFlags::afn);
}

Expr expandExp(math::ExpOp op, Expr x) {
  using namespace std::numbers;
  if (x.type().isF64())
    return {};
  Expr wide = x.toF32(), exponent = wide * log2e;
  if (mayApproximate(op.getFastmath()))
    return exp2(exponent).to(x.type());
  // The exponent's rounding error grows with it, and is added back.
  constexpr double log2eRest = log2e - static_cast<float>(log2e);
  Expr lost = fma(wide, log2eRest, fma(wide, log2e, -exponent));
  lost = select(callIntrinsic("llvm.fabs", wide) < 128, lost, 0);
  Expr power = callIntrinsic("llvm.nvvm.ex2.approx", exponent);
  return (power * fma(lost, ln2, 1)).to(x.type());
}

Expr expandExp2(math::Exp2Op op, Expr x) {
  if (x.type().isF64())
    return {};
  StringRef name = mayApproximate(op.getFastmath()) ? "llvm.nvvm.ex2.approx.ftz"
                                                    : "llvm.nvvm.ex2.approx";
  return callIntrinsic(name, x.toF32()).to(x.type());
}

/// tanh.approx is as exact as a 16-bit type.
Expr expandFastTanh(math::TanhOp op, Expr x) {
  if (!x.type().isF32() || !mayApproximate(op.getFastmath()))
    return {};
  Builder &b = x.builder();
  return {b, LLVM::TanhOp::create(b, x.value(), LLVM::FastmathFlags::afn)};
}

Expr expandRsqrt(math::RsqrtOp, Expr x) {
  Expr wide = x.type().isF64() ? x : x.toF32();
  return (1 / callIntrinsic("llvm.sqrt", wide)).to(x.type());
}

Expr expandIsInf(math::IsInfOp, Expr x) {
  return equal(callIntrinsic("llvm.fabs", x), INFINITY);
}

/// The chip has instructions for these, but upstream's conversion refuses the
/// LLVM dialect's ops for them. It lets a call of the intrinsic pass.
template <typename Op>
LogicalResult replaceByIntrinsic(Op op, PatternRewriter &rewriter) {
  Builder b(op.getLoc(), rewriter);
  StringRef name =
      isa<math::AbsFOp>(*op) ? "fabs" : op->getName().stripDialect();
  rewriter.replaceOp(
      op, callIntrinsic(("llvm." + name).str(), wrap(b, op->getOperands()))
              .value());
  return success();
}

/// Long division, one bit of the quotient at a time. Each step is exact.
LogicalResult expandRemainder(arith::RemFOp op, PatternRewriter &rewriter) {
  Builder b(op.getLoc(), rewriter);
  FloatType type = op.getType().isF64() ? b.getF64Type() : b.getF32Type();
  Expr x = Expr(b, op.getLhs()).to(type), rest = callIntrinsic("llvm.fabs", x);
  Expr divisor = callIntrinsic("llvm.fabs", Expr(b, op.getRhs()).to(type));
  Expr isDefined = rest < INFINITY;
  isDefined = isDefined & (divisor > 0);

  int fraction = static_cast<int>(type.getFPMantissaWidth()) - 1;
  auto exponent = [&](Expr of) {
    Expr bits = nvgpu::bitcast(of, b.getIntegerType(type.getWidth()));
    return (bits >> fraction).toI32();
  };
  Expr lowest = exponent(divisor), multiple = divisor;
  lowest = select(equal(lowest, 0), -fraction, lowest);
  Expr steps = exponent(rest) - lowest + 1;
  forLoop(b, 0, steps, 1, {multiple}, [&](Expr) {
    Expr twice = multiple + multiple;
    multiple = select(twice <= rest, twice, multiple);
  });
  forLoop(b, 0, steps, 1, {multiple, rest}, [&](Expr) {
    Expr fits = multiple >= divisor;
    fits = fits & (multiple <= rest);
    rest = select(fits, rest - multiple, rest);
    multiple = multiple * 0.5;
  });
  rest = select(isDefined, callIntrinsic("llvm.copysign", {rest, x}), NAN);
  rewriter.replaceOp(op, rest.to(op.getType()).value());
  return success();
}

bool isSupported(Operation *op) {
  if (!isa<math::MathDialect>(op->getDialect()))
    return true;
  return isa<math::AbsIOp, math::CountLeadingZerosOp,
             math::CountTrailingZerosOp, math::CtPopOp, math::FmaOp,
             math::IsFiniteOp, math::IsNaNOp, math::TruncOp>(op);
}

RewritePatternSet expansions(MLIRContext *context, const Chip *chip) {
  RewritePatternSet patterns(context);
  nvgpu::populateWgmmaPatterns(patterns);
  constexpr int preferred = 2;
  patterns.add(replaceUnary<math::ExpOp, expandExp>, preferred);
  patterns.add(replaceUnary<math::Exp2Op, expandExp2>, preferred);
  patterns.add(replaceUnary<math::TanhOp, expandFastTanh>, preferred);
  patterns.add(replaceUnary<math::RsqrtOp, expandRsqrt>);
  patterns.add(replaceUnary<math::IsInfOp, expandIsInf>);
  patterns.add(replaceByIntrinsic<math::AbsFOp>);
  patterns.add(replaceByIntrinsic<math::CeilOp>);
  patterns.add(replaceByIntrinsic<math::CopySignOp>);
  patterns.add(replaceByIntrinsic<math::FloorOp>);
  patterns.add(replaceByIntrinsic<math::RoundEvenOp>);
  patterns.add(replaceByIntrinsic<math::RoundOp>);
  patterns.add(replaceByIntrinsic<math::SqrtOp>);

  addFloat8Expansions(patterns);
  if (chip && chip->capability >= nvgpu::firstWithFloat8)
    nvgpu::addFloat8Instructions(patterns);
  else
    nvgpu::addFloat8Pairs(patterns);
  addElementaryFunctions(patterns, [](StringRef) { return true; });
  auto isTanh = [](StringRef name) { return name == "math.tanh"; };
  populateMathF32ExpansionPatterns(patterns, isTanh);
  populateMathPolynomialApproximationPatterns(patterns, isTanh);
  math::populateExpansionPatterns(patterns, {"clampf"});
  arith::populateCeilFloorDivExpandOpsPatterns(patterns);
  memref::populateExpandStridedMetadataPatterns(patterns);
  patterns.add(expandRemainder);
  return patterns;
}

struct ExpandNVGPU : impl::ExpandNVGPUPassBase<ExpandNVGPU> {
  void runOnOperation() override {
    FailureOr<Target> target = Target::of(getOperation());
    if (failed(target))
      return signalPassFailure();
    for (auto kernels : getOperation().getOps<gpu::GPUModuleOp>()) {
      (void)applyPatternsGreedily(kernels,
                                  expansions(&getContext(), target->gpu));
      WalkResult result = kernels.walk([](Operation *op) -> WalkResult {
        if (isSupported(op))
          return WalkResult::advance();
        return emitError(op->getLoc())
               << op->getName() << " on " << op->getOperand(0).getType()
               << " is not supported on a GPU";
      });
      if (result.wasInterrupted())
        return signalPassFailure();
    }
  }
};

} // namespace
} // namespace attn
