// Makes a score region cheap: it runs for every score, beside tensor cores that
// leave time for only a few instructions each.

#include "dialect/ScoreRegions.h"
#include "lib/Backend/NVGPU/Attention/KeyLoops.h"
#include "mlir/Analysis/SliceAnalysis.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn::nvgpu {

using Flags = arith::FastMathFlags;

static ValueRange getProducts(PartialOp op) {
  return op.getScore().getArguments().take_front(op.getProductCount());
}

static void moveScaleIntoRegion(Builder &b, PartialOp op) {
  b.setInsertionPointToStart(&op.getScore().front());
  for (Value product : getProducts(op)) {
    Value scaled = Expr(b, product) * op.getScale().convertToDouble();
    if (scaled != product)
      product.replaceAllUsesExcept(scaled, scaled.getDefiningOp());
  }
  op.setScaleAttr(b.getF64FloatAttr(1));
}

static void moveLastFactorOut(Builder &b, PartialOp op) {
  OpOperand &result = op.getScore().front().getTerminator()->getOpOperand(0);
  auto product = result.get().getDefiningOp<arith::MulFOp>();
  APFloat factor(0.0F);
  if (!product || !matchPattern(product.getRhs(), m_ConstantFloat(&factor)) ||
      !factor.isNormal() || factor.isNegative())
    return;
  result.set(product.getLhs());
  op.setScaleAttr(b.getF64FloatAttr(factor.convertToDouble()));
}

static void allow(Operation *op, Flags flags) {
  if (auto fast = dyn_cast<arith::ArithFastMathInterface>(op))
    op->setAttr(fast.getFastMathAttrName(),
                arith::FastMathFlagsAttr::get(op->getContext(), flags));
}

void allowFastInstructions(ValueRange scores, Type operands,
                           bool unnormalized) {
  bool isF32 = operands.isF32();
  SetVector<Operation *> users;
  for (Value score : scores)
    getForwardSlice(score, &users);
  for (Operation *user : users) {
    // A row's highest score, less the maximum that another op took, must be 0.
    if (unnormalized && isa<arith::SubFOp>(user))
      continue;
    allow(user,
          Flags::contract | Flags::arcp | (isF32 ? Flags::none : Flags::afn));
    for (Value operand : user->getOperands())
      if (auto product = operand.getDefiningOp<arith::MulFOp>())
        allow(product, Flags::contract);
  }
}

void prepareScore(PartialOp op) {
  Builder b(op.getLoc(), op.getContext());
  Type type = getElementTypeOrSelf(op.getQuery());
  if (!op.getWeight().empty())
    allowFastInstructions(op.getWeight().getArgument(0), type,
                          op.getUnnormalized());
  if (op.getScore().empty()) {
    if (!op.getUnnormalized() && op.getScale().convertToDouble() > 0)
      return;
    addIdentityBody(b, op.getScore());
  }
  moveScaleIntoRegion(b, op);
  if (!op.getUnnormalized())
    moveLastFactorOut(b, op);
  allowFastInstructions(getProducts(op), type, op.getUnnormalized());
}

} // namespace attn::nvgpu
