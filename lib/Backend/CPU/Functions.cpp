#include "lib/Backend/CPU/Functions.h"

#include "lib/Backend/CPU/Vectors.h"
#include "lib/Emit/Elementary.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

using namespace mlir;

namespace attn::cpu {
namespace {

// Minimax fits of (2^x − 1) / x on [−½, ½], highest power first. The relative
// errors of 2^x are 9.2e-8 and 1.0e-4.
constexpr double fineFit[] = {0.00132647355, 0.00967151579, 0.0555073358,
                              0.240222424, 0.693147004};
constexpr double coarseFit[] = {0.0550089106, 0.242211178, 0.693282962};

/// Far enough above the least normal exponent, −126, that a weight times a
/// small value is still normal.
constexpr double leastExponent = -100;

/// The others are left to the C library.
bool isExpanded(StringRef name) {
  return llvm::is_contained({"exp", "exp2", "expm1", "sinh", "cosh", "log",
                             "log2", "log1p", "erf", "erfc", "atan", "atan2",
                             "asin", "acos"},
                            name);
}

bool isTanh(StringRef name) { return name == "math.tanh"; }

bool needsExpansion(Operation *op, const Simd &simd) {
  if (isa<math::FmaOp>(op))
    return !simd.hasFma;
  return isa<math::MathDialect>(op->getDialect()) &&
         isa<VectorType>(op->getResult(0).getType()) &&
         !getElementTypeOrSelf(op->getResult(0)).isF64();
}

struct Power {
  Expr flushed() const { return select(isTiny, 0, value); }

  Expr value, isTiny;
};

Power powerOfTwo(Expr x, Expr shift, double unit, ArrayRef<double> fit) {
  Builder &b = x.builder();
  // Adding this leaves round(x), as a biased exponent, in the lowest bits.
  constexpr double rounder = 0x1.8p23 + 127;
  Expr offset = rounder / unit - shift, rounded = x + offset;
  Expr fraction = x - (rounded - offset);
  Expr power = bitcast(bitcast(rounded, b.getI32Type()) << 23, b.getF32Type());

  SmallVector<double> polynomial(fit);
  polynomial.push_back(1);
  for (auto [degree, coefficient] : llvm::enumerate(llvm::reverse(polynomial)))
    coefficient *= std::pow(unit, degree);
  return {evaluate(polynomial, fraction) * power,
          rounded < (rounder + leastExponent) / unit};
}

} // namespace

Expr exp2OfNegative(Expr x, Type roundedTo) {
  ArrayRef<double> fit = roundedTo.isBF16() ? ArrayRef<double>(coarseFit)
                                            : ArrayRef<double>(fineFit);
  return powerOfTwo(x, x.like(0), 1, fit).flushed();
}

Expr exp2Shifted(Expr x, Expr shift, double unit) {
  return powerOfTwo(x, shift, unit, fineFit).flushed();
}

Expr exp2InRange(Expr x, double unit) {
  return powerOfTwo(x, x.like(0), unit, fineFit).value;
}

LogicalResult expandFunctions(const Scope &scope, const Simd &simd) {
  RewritePatternSet patterns(scope.getModule().getContext());
  addElementaryFunctions(patterns, isExpanded);
  populateMathF32ExpansionPatterns(patterns, isTanh);
  populateMathPolynomialApproximationPatterns(patterns, isTanh);
  if (!simd.hasFma)
    math::populateExpansionPatterns(patterns, {"fma"});

  SmallVector<Operation *> ops = scope.getOps();
  llvm::erase_if(ops, [&](Operation *op) { return !needsExpansion(op, simd); });
  return applyOpPatternsGreedily(
      ops, std::move(patterns),
      GreedyRewriteConfig().setStrictness(
          GreedyRewriteStrictness::ExistingAndNewOps));
}

} // namespace attn::cpu
