#include "lib/Backend/NVGPU/Float8.h"

#include "dialect/NumberFormat.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Emit/Float8.h"
#include "lib/Emit/Intrinsic.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace attn::nvgpu {

static StringRef nameOfPair(Type type) {
  return isa<Float8E5M2Type>(type) ? "e5m2x2" : "e4m3x2";
}

/// `convert` takes two neighbours of `x`, and gives a vector of two.
static Expr mapPairs(Expr x, function_ref<Value(Value, Value)> convert) {
  Builder &b = x.builder();
  auto vector = dyn_cast<VectorType>(x.type());
  SmallVector<Value> given = {x}, results;
  if (vector)
    given = vector::ToElementsOp::create(b, x.value()).getResults();
  for (size_t i = 0; i < given.size(); i += 2) {
    Value pair = convert(given[i], given[std::min(i + 1, given.size() - 1)]);
    llvm::append_range(results,
                       vector::ToElementsOp::create(b, pair).getResults());
  }
  if (!vector)
    return {b, results.front()};
  results.truncate(given.size());
  return {b, vector::FromElementsOp::create(
                 b, vector.clone(results.front().getType()), results)};
}

static LogicalResult extend(arith::ExtFOp op, PatternRewriter &rewriter) {
  Type narrow = getElementTypeOrSelf(op.getIn());
  if (!isFloat8(narrow))
    return rewriter.notifyMatchFailure(op, "it is not from fp8");
  Builder b(op.getLoc(), rewriter);
  Expr bytes = reinterpret({b, op.getIn()}, b.getI8Type());
  Expr halves = mapPairs(bytes, [&](Value low, Value high) {
    Value pair = vector::FromElementsOp::create(
        b, VectorType::get(2, b.getI8Type()), ValueRange{low, high});
    return callIntrinsic(
               "llvm.nvvm." + nameOfPair(narrow) + ".to.f16x2.rn",
               VectorType::get(2, b.getF16Type()),
               Expr(b, LLVM::BitcastOp::create(b, b.getI16Type(), pair)))
        .value();
  });
  rewriter.replaceOp(op, halves.to(getElementTypeOrSelf(op)).value());
  return success();
}

static LogicalResult truncate(arith::TruncFOp op, PatternRewriter &rewriter) {
  Type narrow = getElementTypeOrSelf(op);
  if (!isFloat8(narrow) || op.getRoundingmode() ||
      getElementTypeOrSelf(op.getIn()).isF64())
    return rewriter.notifyMatchFailure(op, "no instruction rounds like this");
  Builder b(op.getLoc(), rewriter);
  Expr x = Expr(b, op.getIn()).toF32();
  Expr bytes = mapPairs(x, [&](Value low, Value high) -> Value {
    return LLVM::BitcastOp::create(
        b, VectorType::get(2, b.getI8Type()),
        callIntrinsic("llvm.nvvm.ff.to." + nameOfPair(narrow) + ".rn",
                      b.getI16Type(), wrap(b, {high, low}))
            .value());
  });
  // The instruction saturates, and the next code is infinity or NaN. These are
  // the ties with the step after the highest.
  Expr magnitude = max(x, -x);
  Expr overflows =
      isa<Float8E5M2Type>(narrow) ? magnitude >= 61440 : magnitude > 464;
  bytes = bytes + overflows.to(b.getI8Type());
  rewriter.replaceOp(op, reinterpret(bytes, narrow).value());
  return success();
}

/// The steps are those of `addFloat8Expansions`, on both halves at once.
static LogicalResult extendPair(arith::ExtFOp op, PatternRewriter &rewriter) {
  Builder b(op.getLoc(), rewriter);
  Type narrow = getElementTypeOrSelf(op.getIn());
  if (!isFloat8(narrow) || op.getType() != VectorType::get(2, b.getF16Type()))
    return rewriter.notifyMatchFailure(op, "it is not from a pair of fp8");
  Expr pair =
      bitcast(reinterpret({b, op.getIn()}, b.getI8Type()), b.getI16Type());
  pair = extendUnsigned(pair, b.getI32Type());
  Expr bits = permuteBytes(pair, pair.like(0), 0x1404);
  if (isa<Float8E5M2Type>(narrow)) {
    rewriter.replaceOp(op, bitcast(bits, op.getType()).value());
    return success();
  }
  constexpr int both = 0x10001;
  Expr size = (bits >> 1) & 0x3f80 * both;
  Expr isNaN = (size + 0x80 * both) & 0x4000 * both;
  bits = (bits & ~(0x7fff * both)) | size | isNaN;
  rewriter.replaceOp(op, (bitcast(bits, op.getType()) * 0x1p8).value());
  return success();
}

void addFloat8Pairs(RewritePatternSet &patterns) {
  patterns.add(extendPair, kFloat8Benefit + 1);
}

void addFloat8Instructions(RewritePatternSet &patterns) {
  patterns.add(extend, kFloat8Benefit + 1);
  patterns.add(truncate, kFloat8Benefit + 1);
}

} // namespace attn::nvgpu
