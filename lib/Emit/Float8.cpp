#include "lib/Emit/Float8.h"

#include "dialect/NumberFormat.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace attn {

static bool isE5M2(Type type) {
  return isa<Float8E5M2Type>(getElementTypeOrSelf(type));
}

/// Moves the fields to where f16 has them, which covers subnormals too.
static Expr extend(Expr x, Type element) {
  Builder &b = x.builder();
  Expr byte = reinterpret(x, b.getI8Type());
  if (isE5M2(x.type()))
    return reinterpret(extendUnsigned(byte, b.getI16Type()) << 8,
                       b.getF16Type())
        .to(element);
  constexpr int64_t kTopOfExponent = 0x4000;
  Expr bits = (byte.to(b.getI16Type()) << 7) & ~kTopOfExponent;
  // Only NaN, whose seven bits are all set, carries that far.
  bits = bits | ((bits + 0x80) & kTopOfExponent);
  Expr half = reinterpret(bits, b.getF16Type());
  // The exponent's bias is 7, and that of f16 is 15.
  return ((element.isF16() ? half : half.toF32()) * 0x1p8).to(element);
}

/// To the nearest, ties to even. What overflows becomes infinite, or NaN where
/// there is no infinity.
static Expr truncate(Expr x, FloatType narrow) {
  Builder &b = x.builder();
  if (!getElementTypeOrSelf(x.type()).isF64())
    x = x.toF32();
  auto wide = cast<FloatType>(getElementTypeOrSelf(x.type()));
  auto lowestExponent = [](FloatType type) -> int64_t {
    return APFloat::semanticsMinExponent(type.getFloatSemantics());
  };
  int64_t fraction = wide.getFPMantissaWidth() - 1;
  int64_t dropped = wide.getFPMantissaWidth() - narrow.getFPMantissaWidth();
  Type integer = b.getIntegerType(wide.getWidth());
  Expr all = reinterpret(x, integer);
  Expr bits = all & llvm::maxIntN(wide.getWidth());
  Expr magnitude = reinterpret(bits, wide);

  int64_t rebias = (lowestExponent(narrow) - lowestExponent(wide)) << fraction;
  Expr isOdd = (bits >> dropped) & 1;
  Expr normal = bits + (((int64_t{1} << (dropped - 1)) - 1) - rebias);
  normal = min((normal + isOdd) >> dropped, isE5M2(narrow) ? 0x7c : 0x7f);
  if (isE5M2(narrow))
    normal = select(notEqual(x, x), 0x7e, normal);
  // Beside this power of two, a float's last bit is the step of the subnormals.
  double smallest = std::ldexp(1, int(lowestExponent(narrow)));
  Expr subnormal =
      reinterpret(magnitude + std::ldexp(smallest, int(dropped)), integer);
  Expr rest = select(magnitude < smallest, subnormal, normal);
  Expr sign = (all >> (wide.getWidth() - 8)) & 0x80;
  return reinterpret((rest | sign).to(b.getI8Type()), narrow);
}

static Expr computeInF32(Builder &b, Operation *op) {
  Exprs operands = wrap(b, op->getOperands());
  for (Expr &operand : operands)
    if (isFloat8(operand.type()))
      operand = operand.toF32();
  Type type = op->getResult(0).getType(), wide = type;
  if (auto vector = dyn_cast<VectorType>(type); isFloat8(type))
    wide = vector ? Type(vector.clone(b.getF32Type())) : b.getF32Type();
  return Expr(b, clone(b, op, wide, unwrap(operands))->getResult(0))
      .to(getElementTypeOrSelf(type));
}

namespace {

struct ExpandFloat8 : OpTraitRewritePattern<OpTrait::Elementwise> {
  using OpTraitRewritePattern::OpTraitRewritePattern;

  LogicalResult matchAndRewrite(Operation *op,
                                PatternRewriter &rewriter) const override {
    if (!isa<arith::ArithDialect, math::MathDialect>(op->getDialect()) ||
        isa<arith::BitcastOp, arith::SelectOp>(op) ||
        op->getNumResults() != 1 ||
        !(isFloat8(op->getResult(0).getType()) ||
          llvm::any_of(op->getOperandTypes(), isFloat8)))
      return rewriter.notifyMatchFailure(op, "it computes with no such float");
    Builder b(op->getLoc(), rewriter);
    Expr x(b, op->getOperand(0));
    Type element = getElementTypeOrSelf(op->getResult(0));
    auto rounding = dyn_cast<arith::TruncFOp>(op);
    if (rounding && rounding.getRoundingmode().value_or(
                        arith::RoundingMode::to_nearest_even) !=
                        arith::RoundingMode::to_nearest_even)
      return rewriter.notifyMatchFailure(op, "it does not round to even");
    Value result = isa<arith::ExtFOp>(op) ? extend(x, element)
                   : rounding ? truncate(x, cast<FloatType>(element))
                              : computeInF32(b, op);
    rewriter.replaceOp(op, result);
    return success();
  }
};

} // namespace

void addFloat8Expansions(RewritePatternSet &patterns) {
  patterns.add<ExpandFloat8>(patterns.getContext(), kFloat8Benefit);
}

} // namespace attn
